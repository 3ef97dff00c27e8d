"""Computes attention over a prefix tree: by FlexAttention's blocks on CUDA, and in spans on a CPU.

FlexAttention has no backward pass on a CPU. But in depth-first order a stretch of rows sees only itself and the
ancestors of its first row, so a tree there is a few ordinary attention calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from skyrl_agent.models.architectures import head_width
from skyrl_agent.training.packing import Pack

BLOCK = 128
_NARROWEST_HEAD = 16  # that FlexAttention compiles for
_CALL_COST = 2**15  # of one more span, in query-key pairs
_NAME = "skyrl_agent_tree"


@dataclass(frozen=True)
class TreeSpan:
    """Describes a stretch of a pack's rows that one attention call computes."""

    rows: int
    keys: Tensor
    """The ancestors' rows, and then its own."""
    hidden: Tensor | None
    """For each row, the keys that it must not see. None for a chain that the causal kernel does more quickly."""


class PrefixStates:
    """Keeps a shared prefix's keys and values, and gathers their gradients, while the packs that continue it run."""

    def __init__(self) -> None:
        self._computed: dict[int, tuple[Tensor, Tensor]] = {}
        self._detached: dict[int, tuple[Tensor, ...]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._computed

    def record(self, layer: int, key: Tensor, value: Tensor) -> None:
        if layer not in self._computed:  # a layer that is recomputed comes here again
            self._computed[layer] = key, value
            self._detached[layer] = tuple(t.detach().requires_grad_(t.requires_grad) for t in (key, value))

    def prepend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Puts the prefix's keys and values before a pack's. The pack's backward pass stops at them."""
        keys, values = self._detached[layer]
        return torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)

    def backward(self) -> None:
        """Passes the gradient that has gathered back through the prefix, and frees its states."""
        pairs = [
            (tensor, leaf.grad)
            for layer, tensors in self._computed.items()
            for tensor, leaf in zip(tensors, self._detached[layer], strict=True)
            if leaf.grad is not None
        ]
        if pairs:
            torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])
        self._computed, self._detached = {}, {}


def use_tree_attention(model: Any) -> None:
    """Makes `model` take what `mask_arguments` gives, whatever attention its config asked for."""
    AttentionInterface.register(_NAME, _attend)
    model.set_attn_implementation(_NAME)


def mask_arguments(pack: Pack, device: torch.device, sizes: Any) -> dict[str, Any]:
    """Returns the keyword arguments that tell a model the shape of the pack's trees."""
    if pack.is_flat and not pack.prefix:
        return {"attention_mask": None}
    if device.type == "cuda" and head_width(sizes) >= _NARROWEST_HEAD:
        return {"attention_mask": block_mask(pack, device)}
    return {"tree_spans": plan_spans(pack, device)}  # transformers passes on only the kinds of mask that it knows


def block_mask(pack: Pack, device: torch.device) -> BlockMask:
    """Builds the mask from each block's extremes, so nothing of the size of a dense mask ever exists."""
    ends = pad(pack.subtree_ends, (0, -len(pack) % BLOCK)).to(device)
    by_block = ends.view(-1, BLOCK)
    blocks = torch.arange(len(by_block), device=device)
    query, key = blocks[:, None], blocks[None, :]
    is_full = (key < query) & (by_block.amin(dim=1)[None, :] >= (query + 1) * BLOCK)
    is_partial = (key <= query) & (by_block.amax(dim=1)[None, :] > query * BLOCK) & ~is_full

    def attends(_batch: Tensor, _head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return (key_index <= query_index) & (query_index < ends[key_index])

    def listed(is_used: Tensor) -> tuple[Tensor, Tensor]:
        order = is_used.int().argsort(dim=1, descending=True, stable=True)
        return is_used.sum(dim=1).int()[None, None], order.int()[None, None]

    return BlockMask.from_kv_blocks(
        *listed(is_partial), *listed(is_full), BLOCK_SIZE=BLOCK, mask_mod=attends, seq_lengths=(len(pack), len(pack))
    )


def plan_spans(pack: Pack, device: torch.device) -> list[TreeSpan]:
    """Cuts a pack into spans. Rows count from the start of the pack's prefix, which has keys and no queries."""
    first = len(pack.prefix.token_ids) if pack.prefix else 0
    depths = [*range(first), *pack.positions.tolist()]
    chain_starts = [first, *(row for row in range(first + 1, len(depths)) if depths[row] != depths[row - 1] + 1)]
    bounds: list[tuple[int, int, bool]] = []  # start, end, and whether it is one chain

    def cost(start: int, end: int, is_chain: bool) -> float:
        keys = depths[start] + end - start
        return _CALL_COST + min((end - start) * keys, keys * keys / 2 if is_chain else torch.inf)

    for start, end in pairwise([*chain_starts, len(depths)]):
        if bounds and cost(bounds[-1][0], end, False) <= cost(*bounds[-1]) + cost(start, end, True):
            bounds[-1] = (bounds[-1][0], end, False)
        else:
            bounds.append((start, end, True))

    ends, spans = torch.cat([torch.full((first,), len(depths)), pack.subtree_ends + first]).to(device), []
    for start, end, is_chain in bounds:
        rows = torch.arange(start, end, device=device)
        keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], rows])
        if is_chain and depths[start] <= end - start:
            spans.append(TreeSpan(len(rows), keys, None))
        else:
            spans.append(TreeSpan(len(rows), keys, (keys > rows[:, None]) | (ends[keys] <= rows[:, None])))
    return spans


def attend_in_spans(query: Tensor, key: Tensor, value: Tensor, spans: list[TreeSpan], scale: float) -> Tensor:
    """Attends span by span. The inputs are [1, head, row, width], and the output is [1, row, head, width]."""
    outputs = []
    for span, queries in zip(spans, query.split([span.rows for span in spans], dim=2), strict=True):
        keys, values = key.index_select(2, span.keys), value.index_select(2, span.keys)
        if span.hidden is None:
            # The causal kernel lines queries up with the first keys, so the ancestors get blank ones.
            blank = len(span.keys) - span.rows
            queries = pad(queries, (0, 0, blank, 0)) if blank else queries
            output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
            outputs.append(output[:, :, blank:].transpose(1, 2))
        else:
            output = scaled_dot_product_attention(queries, keys, values, ~span.hidden, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    spans = options.get("tree_spans")
    if prefix := options.get("record_prefix"):
        prefix.record(module.layer_idx, key, value)
    elif prefix := options.get("continue_prefix"):
        key, value = prefix.prepend(module.layer_idx, key, value)
    if mask is None and spans is None:
        return sdpa_attention_forward(module, query, key, value, None, **options)[0], None
    # Under autocast, norms and RoPE leave the queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if spans:
        return attend_in_spans(query, key, value, spans, options["scaling"]), None
    kernel: Any = _compiled() if query.is_cuda else flex_attention
    output = kernel(query, key, value, block_mask=mask, scale=options["scaling"], enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)  # no two packs have the same length
