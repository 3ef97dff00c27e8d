import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from skyrl_agent.models.architectures import PLAIN_DECODERS
from skyrl_agent.training.backends.pytorch import forward
from skyrl_agent.training.batch import sequences_of
from skyrl_agent.training.packing import Packer, TokenSequence
from tests.support.episodes import episode, group, linear_tree
from tests.support.models import UNSHARED, VOCABULARY, tiny_model
from tests.support.training import LocalTrainer, configured
from tests.training.cases import assert_matches_flat_sequences, random_groups

QWEN3_VOCABULARY = 151_936


@pytest.mark.parametrize("model_type", sorted(PLAIN_DECODERS))
async def test_every_listed_architecture_trains_as_a_tree(model_type):
    model = tiny_model(model_type)
    groups = random_groups(model, seed=3)
    packer = (await assert_matches_flat_sequences(model, configured(), groups)).policy.info.packer
    assert not all(pack.is_flat for pack in packer.pack(sequences_of([e.tree for e in groups[0].episodes])[0]).packs)


@pytest.mark.parametrize("kind", UNSHARED)
async def test_a_model_for_which_a_tree_is_wrong_trains_flat(kind):
    model_type, changes = UNSHARED[kind]
    model = tiny_model(model_type, **changes)
    trainer = await assert_matches_flat_sequences(model, configured(), random_groups(model, seed=3))
    assert not trainer.policy.info.packer.uses_trees


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("opt", {"dropout": 0.5}),
        ("starcoder2", {"embedding_dropout": 0.5}),
    ],
)
async def test_a_models_own_attention_setting_or_dropout_changes_nothing(model_type, changes):
    model = tiny_model(model_type, **changes)
    await assert_matches_flat_sequences(model, configured(), random_groups(model, seed=3))


async def test_logits_in_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(forward, "_LOGITS_PER_CHUNK", 3 * VOCABULARY)
    model = tiny_model()
    await assert_matches_flat_sequences(model, configured(), random_groups(model, seed=5))


@pytest.mark.parametrize(("model_type", "logits_per_chunk"), [("llama", 2**26), ("llama", VOCABULARY), ("gemma2", 1)])
async def test_the_entropy_is_that_of_the_whole_distribution_at_each_trained_token(
    model_type, logits_per_chunk, monkeypatch
):
    monkeypatch.setattr(forward, "_LOGITS_PER_CHUNK", logits_per_chunk)
    model, replies = tiny_model(model_type), [[3, 4, 5], [3, 6]]
    logits = torch.cat([model(torch.tensor([[1, 2, *reply[:-1]]])).logits[0, 1:] for reply in replies])
    expected = torch.distributions.Categorical(logits=logits / 0.7).entropy().mean().item()
    played = group(*(episode(reward, linear_tree([1, 2], reply)) for reward, reply in enumerate(replies)))
    metrics = await LocalTrainer(model, configured(), temperature=0.7).update([played, group(episode(1), episode(1))])
    assert metrics["policy/entropy"] == pytest.approx(expected, abs=1e-5)


def peak_bytes(device, tokens):
    """What a forward and backward pass of a thin model adds, with every token a target."""

    def peak():
        if device == "cuda":
            return torch.cuda.max_memory_allocated()
        # Not getrusage, whose peak starts at the parent's.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    model = tiny_model("qwen3", vocab_size=QWEN3_VOCABULARY, num_hidden_layers=1).to(device)
    policy = LocalTrainer(model).policy
    (pack,) = Packer(tokens).pack([TokenSequence(list(range(tokens)), list(range(1, tokens)))]).packs
    before = peak()
    policy.forward(pack).sum().backward()
    assert model.lm_head.weight.grad.norm() > 0
    return peak() - before


@pytest.mark.parametrize(
    ("device", "tokens"),
    [
        ("cpu", 4096),  # whole logits would already be 2.5 GB
        pytest.param("cpu", 32768, marks=pytest.mark.long),
        pytest.param("cuda", 32768, marks=pytest.mark.gpu),
    ],
)
def test_the_output_head_adds_under_2_gb(device, tokens):
    """With `pytest -s`, this prints the figure that the manual gives."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        added = fresh.submit(peak_bytes, device, tokens).result()
    print(f"\n{tokens} tokens on {device}: {added / 1e9:.2f} GB")
    assert 0 < added < 2e9
