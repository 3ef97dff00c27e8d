"""Training on tokens that were sampled with top-k or top-p."""

import random
from dataclasses import replace

import pytest
import torch

from skyrl_agent.runs.episodes import read_episodes, write_episodes
from skyrl_agent.training.backend import TEACHER
from skyrl_agent.training.backends.pytorch import head
from tests.support.episodes import episode, group, linear_tree
from tests.support.models import VOCABULARY, tiny_model
from tests.support.training import LocalTrainer, configured
from tests.training.cases import WITH_TEACHER, assert_matches_flat_sequences, random_groups
from tests.training.reference import flat_loss


def with_kept_sets(groups):
    """Gives most replies kept sets, which differ even where two replies share a context, as old weights' may."""
    draw = random.Random(0)
    for tree in (each.tree for played in groups for each in played.episodes):
        for index, segment in enumerate(tree.segments):
            if segment.sampled and draw.random() < 0.8:
                sets = [{token, *draw.sample(range(VOCABULARY), draw.randrange(9))} for token in segment.token_ids]
                tree.segments[index] = replace(segment, kept_ids=tuple(map(tuple, sets)))
    return groups


@pytest.mark.parametrize(
    ("model_type", "changes", "logits_per_chunk"),
    [
        ("llama", {}, 2**26),
        ("gemma3_text", {"final_logit_softcapping": 1.5}, 3 * VOCABULARY),
        ("qwen3_5_text", {}, 3 * VOCABULARY),
        ("bloom", {}, 1),
    ],
)
async def test_the_policy_and_its_reference_are_normalised_over_each_tokens_kept_set(
    model_type, changes, logits_per_chunk, monkeypatch
):
    monkeypatch.setattr(head, "_LOGITS_PER_CHUNK", logits_per_chunk)
    model, reference = (tiny_model(model_type, seed, **changes) for seed in range(2))
    config = configured({"use_kl_loss": True, "kl_loss_coef": 0.3, "policy_loss_type": "cispo"})
    groups = random_groups(model, seed=3)
    whole = flat_loss(model, groups, config.algorithm, reference=reference, temperature=0.7).item()
    trainer = await assert_matches_flat_sequences(model, config, with_kept_sets(groups), 0.7, reference)
    assert trainer.metrics["policy/loss"] != pytest.approx(whole, abs=1e-3)


async def test_a_teacher_scores_the_whole_vocabulary():
    model = tiny_model()
    trainer = LocalTrainer(model, configured(**WITH_TEACHER), {TEACHER: tiny_model(seed=1)})
    whole = await trainer.samples(random_groups(model, seed=3))
    cut = await trainer.samples(with_kept_sets(random_groups(model, seed=3)))
    torch.testing.assert_close(*([each.teacher_logprobs for each in samples[0]] for samples in (whole, cut)))


def test_kept_sets_are_stored_with_their_episode(tmp_path):
    (played,) = with_kept_sets([group(episode(1, linear_tree([1, 2], [3, 4], [5], [6], [7], [8, 9])))])
    write_episodes(tmp_path / "episodes.parquet", [played], 1, "train")
    (stored,) = read_episodes(tmp_path / "episodes.parquet")
    assert stored.tree == played.episodes[0].tree and any(reply.kept_ids for reply in stored.tree.replies())
