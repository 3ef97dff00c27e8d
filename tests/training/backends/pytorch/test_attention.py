import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask

from skyrl_agent.training.backend import POLICY, REFERENCE
from skyrl_agent.training.backends.pytorch import attention, forward
from skyrl_agent.training.backends.pytorch.attention import BLOCK, TreeMasks, attend_in_spans, block_mask, plan_spans
from skyrl_agent.training.batch import sequences_of
from skyrl_agent.training.packing import Packer, TokenSequence
from tests.support.episodes import episode, group, linear_tree
from tests.support.models import tiny_model
from tests.support.training import LocalTrainer, configured, loss_and_gradient, record_gradients
from tests.training.cases import random_groups
from tests.training.reference import assert_close_gradient, dense_mask, flat_loss, take_gradient

CPU = torch.device("cpu")
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 50, 127, 128, 129, 300])), min_size=1, max_size=3)
WINDOWS = st.sampled_from([None, None, 2, 128, 290])


def one_pack(lists):
    (pack,) = Packer(10**6).pack([TokenSequence([*ids, 0], [len(ids)], index) for index, ids in enumerate(lists)]).packs
    return pack


def windowed(pack, window):
    return dense_mask(pack) & (pack.positions[:, None] - pack.positions < (window or torch.inf))


def tokens_of(counts, indices):
    """Which pairs of tokens lie in the listed blocks."""
    used = torch.zeros(indices.shape[-2:], dtype=torch.bool)
    for row, (count, listed) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
        used[row, listed[:count]] = True
    return used.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


@settings(max_examples=40)
@given(st.lists(RUNS, min_size=1, max_size=4), WINDOWS)
def test_the_block_mask_is_the_dense_one_and_lists_no_empty_block(forest, window):
    pack = one_pack([[token for token, length in runs for _ in range(length)] for runs in forest])
    mask, size = block_mask(pack, CPU, window), len(pack)
    dense = windowed(pack, window)
    inside = create_mask(mask.mask_mod, 1, 1, size, size, CPU)[0, 0]
    # The backward pass reads the same blocks by key.
    for partial, full in [
        (tokens_of(mask.kv_num_blocks, mask.kv_indices), tokens_of(mask.full_kv_num_blocks, mask.full_kv_indices)),
        (tokens_of(mask.q_num_blocks, mask.q_indices).T, tokens_of(mask.full_q_num_blocks, mask.full_q_indices).T),
    ]:
        assert torch.equal(full[:size, :size] | (partial[:size, :size] & inside), dense)
        assert not (partial & full).any()
        needed = torch.nn.functional.max_pool2d(dense[None].float(), BLOCK, ceil_mode=True)[0].bool()
        listed = (partial | full)[::BLOCK, ::BLOCK]
        assert torch.equal(listed, needed) or (window and not pack.is_flat)  # depths then bound a block only roughly


@settings(max_examples=40)
@given(st.lists(RUNS, min_size=1, max_size=4), WINDOWS)
def test_spans_give_the_output_and_the_gradients_of_a_dense_mask(forest, window):
    pack = one_pack([[token for token, length in runs for _ in range(length)] for runs in forest])
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(pack), 4, requires_grad=True) for heads in (2, 1, 1)]
    query, key, value = inputs
    scores = (query @ key.mT / 2).masked_fill(~windowed(pack, window), -torch.inf)
    spans = plan_spans(pack, CPU, window)
    outputs = [(scores.softmax(-1) @ value).transpose(1, 2), attend_in_spans(*inputs, spans, 0.5)]
    dense, ours = ([output, *torch.autograd.grad(output.square().sum(), inputs)] for output in outputs)
    torch.testing.assert_close(ours, dense, atol=1e-3, rtol=1e-4)


def test_replies_to_one_prompt_do_not_meet_each_others_keys():
    spans = plan_spans(one_pack([[0] * 900 + [reply] * 300 for reply in range(1, 5)]), CPU)
    assert [(span.rows, len(span.keys), span.hidden is None) for span in spans] == [(1200, 1200, True)] + [
        (300, 1200, False)
    ] * 3


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss"])
def test_a_model_computes_the_same_with_either_mask(model_type, monkeypatch):
    model = LocalTrainer(tiny_model(model_type)).policy
    pack = one_pack([[1] * 150 + [2] * 140, [1] * 150 + [3] * 30, [4] * 20])
    with torch.no_grad():
        in_spans = model.forward(pack)
        monkeypatch.setattr(forward, "tree_masks", lambda pack, device, _: TreeMasks(pack, device, in_blocks=True))
        torch.testing.assert_close(model.forward(pack), in_spans, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("cached_tokens", [8, 40])
async def test_packs_on_a_shared_prefix_give_the_gradient_of_flat_sequences(model_type, recomputes, cached_tokens):
    draw = random.Random(0)

    def ids(count):
        return draw.choices(range(200), k=count)

    groups = [
        group(*(episode(i % 2, linear_tree(prompt, ids(4), ids(3), ids(3))) for i in range(6)))
        for prompt in (ids(20), ids(17))
    ]
    model, keys = tiny_model(model_type), {"gradient_checkpointing": recomputes, "update_epochs_per_batch": 2}
    config = configured({"max_seq_len": 999, "use_kl_loss": True, "kl_loss_coef": 0.3}, **keys)
    reference = tiny_model(model_type, seed=1)
    flat_loss(model, groups, config.algorithm, reference=reference).backward()
    expected, trainer = take_gradient(model), LocalTrainer(model, config, {REFERENCE: reference})

    info = trainer.backend.models[POLICY]
    packer = replace(info.packer, cost=replace(info.packer.cost, overhead=0, cached_tokens=cached_tokens))
    trainer.backend.models[POLICY] = replace(info, packer=packer)
    packed = packer.pack(sequences_of([each.tree for played in groups for each in played.episodes])[0])
    assert len({pack.prefix for pack in packed.packs}) == 2 < len(packed.packs)
    gradients = record_gradients(trainer.backend)
    assert (await trainer.update(groups))["tokens/computed"] == packed.computed_tokens <= 19 + 16 + 12 * 10
    torch.testing.assert_close(gradients[POLICY], [expected] * 2, atol=1e-5, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "bf16"),
    [("llama", False), ("qwen3", True), ("qwen3_moe", True), ("gemma3", False), ("gpt_oss", False)],
)
async def test_block_sparse_trees_with_recomputed_layers_give_the_gradient_of_flat_sequences(
    model_type, bf16, monkeypatch
):
    model = tiny_model(model_type, head_dim=64, initializer_range=0.05 if bf16 else 0.2).cuda()
    config = configured({"max_seq_len": 8192}, bf16=bf16, gradient_checkpointing=True)
    short = [group(episode(1, linear_tree([1, 2], [3, 4])), episode(0, linear_tree([1, 2], [5, 6, 7])))]
    batches = [short, *(random_groups(model, seed, longest=40 * seed) for seed in range(1, 9))]
    expected = []
    for groups in batches:
        flat_loss(model, groups, config.algorithm).backward()
        expected.append(take_gradient(model))

    monkeypatch.setattr(attention, "sdpa_attention_forward", None)  # so every pass below is block-sparse
    trainer = LocalTrainer(model, config)
    for groups, flat in zip(batches, expected, strict=True):
        assert_close_gradient((await loss_and_gradient(trainer, groups))[1], flat, 0.1 if bf16 else 1e-3)
