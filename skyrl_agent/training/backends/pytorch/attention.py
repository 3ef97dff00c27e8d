"""Computes attention over a prefix tree: by FlexAttention's blocks on CUDA, and in spans on a CPU.

FlexAttention has no backward pass on a CPU. But in depth-first order a stretch of rows sees only itself and the
ancestors of its first row, so a tree there is a few ordinary attention calls. Both forms take sliding windows
and attention sinks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, flex_attention
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from skyrl_agent.models.architectures import head_width, sliding_window
from skyrl_agent.models.layers import attend
from skyrl_agent.training.packing import Pack

BLOCK = 128
_NARROWEST_HEAD = 16  # that FlexAttention compiles for
_CALL_COST = 2**15  # of one more span, in query-key pairs
_WINDOWED_ROWS = 256  # in a span under a sliding window: with more, most of its pairs would be hidden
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


class TreeMasks:
    """Tells a decoder's layers the shape of a pack's trees. It builds one mask for each sliding window."""

    def __init__(self, pack: Pack, device: torch.device, *, in_blocks: bool) -> None:
        self._pack, self._device, self._in_blocks = pack, device, in_blocks
        self._longest = int(pack.positions.max()) + 1
        self._is_flat = pack.is_flat and not pack.prefix
        self._masks: dict[int | None, BlockMask | list[TreeSpan]] = {}

    def of(self, window: int | None, *, has_sinks: bool) -> BlockMask | list[TreeSpan] | None:
        """Returns a layer's mask, or None where plain causal attention is right."""
        window = window if window and window < self._longest else None
        if self._is_flat and not window and not has_sinks:
            return None
        if window not in self._masks:
            self._masks[window] = (block_mask if self._in_blocks else plan_spans)(self._pack, self._device, window)
        return self._masks[window]


def use_tree_attention(decoder: Any) -> None:
    """Makes `decoder` take `tree_masks`, whatever attention its config asked for."""
    AttentionInterface.register(_NAME, _attend)
    decoder.set_attn_implementation(_NAME)


def tree_masks(pack: Pack, device: torch.device, sizes: Any) -> TreeMasks:
    return TreeMasks(pack, device, in_blocks=device.type == "cuda" and head_width(sizes) >= _NARROWEST_HEAD)


def block_mask(pack: Pack, device: torch.device, window: int | None = None) -> BlockMask:
    """Builds the mask from each block's extremes, so nothing of the size of a dense mask ever exists."""
    ends = pad(pack.subtree_ends, (0, -len(pack) % BLOCK)).to(device)
    by_block = ends.view(-1, BLOCK)
    blocks = torch.arange(len(by_block), device=device)
    query, key = blocks[:, None], blocks[None, :]
    is_full = (key < query) & (by_block.amin(dim=1)[None, :] >= (query + 1) * BLOCK)
    is_used = (key <= query) & (by_block.amax(dim=1)[None, :] > query * BLOCK)

    def is_ancestor(_batch: Tensor, _head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return (key_index <= query_index) & (query_index < ends[key_index])

    attends: Callable[..., Tensor] = is_ancestor
    if window:
        depths = torch.cat([pack.positions, pack.positions[-1].repeat(len(ends) - len(pack))]).to(device)
        starts = depths - window  # a tensor, since the compiled kernel would make a number dynamic
        lowest, highest = depths.view(-1, BLOCK).aminmax(dim=1)
        is_full &= highest[:, None] - lowest[None, :] < window
        is_used &= lowest[:, None] - highest[None, :] < window
        attends = and_masks(is_ancestor, lambda _batch, _head, query, key: depths[key] > starts[query])
    is_partial = is_used & ~is_full

    def listed(is_used: Tensor) -> tuple[Tensor, Tensor]:
        order = is_used.int().argsort(dim=1, descending=True, stable=True)
        return is_used.sum(dim=1).int()[None, None], order.int()[None, None]

    return BlockMask.from_kv_blocks(
        *listed(is_partial), *listed(is_full), BLOCK_SIZE=BLOCK, mask_mod=attends, seq_lengths=(len(pack), len(pack))
    )


def plan_spans(pack: Pack, device: torch.device, window: int | None = None) -> list[TreeSpan]:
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

    if window:
        cuts = [*range(first, len(depths), _WINDOWED_ROWS), len(depths)]
        bounds = [(start, end, False) for start, end in pairwise(cuts)]

    ends, spans = torch.cat([torch.full((first,), len(depths)), pack.subtree_ends + first]).to(device), []
    depth_of = torch.cat([torch.arange(first), pack.positions]).to(device)
    for start, end, is_chain in bounds:
        rows = torch.arange(start, end, device=device)
        keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], rows])
        if is_chain and depths[start] <= end - start:
            spans.append(TreeSpan(len(rows), keys, None))
            continue
        if window:
            keys = keys[depth_of[keys] > min(depths[start:end]) - window]
        hidden = (keys > rows[:, None]) | (ends[keys] <= rows[:, None])
        if window:
            hidden |= depth_of[keys] <= depth_of[rows, None] - window
        spans.append(TreeSpan(len(rows), keys, hidden))
    return spans


def attend_in_spans(
    query: Tensor, key: Tensor, value: Tensor, spans: list[TreeSpan], scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Attends span by span. The inputs are [1, head, row, width], and the output is [1, row, head, width]."""
    outputs, sinks = [], None if sinks is None else sinks[:, None]
    for span, queries in zip(spans, query.split([span.rows for span in spans], dim=2), strict=True):
        keys, values = key.index_select(2, span.keys), value.index_select(2, span.keys)
        if span.hidden is None:
            # The causal kernel lines queries up with the first keys, so the ancestors get blank ones.
            blank = len(span.keys) - span.rows
            queries = pad(queries, (0, 0, blank, 0)) if blank else queries
            outputs.append(attend(queries, keys, values, None, scale, sinks)[:, :, blank:].transpose(1, 2))
        else:
            outputs.append(attend(queries, keys, values, ~span.hidden, scale, sinks).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any) -> tuple[Tensor, None]:
    if prefix := options.get("record_prefix"):
        prefix.record(module.layer_idx, key, value)
    elif prefix := options.get("continue_prefix"):
        key, value = prefix.prepend(module.layer_idx, key, value)
    window, sinks = sliding_window(module.config, module.layer_idx), options.get("s_aux")
    # A caller that gives no masks has one flat sequence.
    masks = options.get("tree_masks") or tree_masks(_chain(query.shape[2]), query.device, module.config)
    if (mask := masks.of(window, has_sinks=sinks is not None)) is None:
        return sdpa_attention_forward(module, query, key, value, None, **options)[0], None
    # Under autocast, norms and RoPE leave the queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if isinstance(mask, list):
        return attend_in_spans(query, key, value, mask, options["scaling"], sinks), None
    kernel: Any = _compiled() if query.is_cuda else flex_attention
    kernel = partial(kernel, query, key, value, block_mask=mask, scale=options["scaling"], enable_gqa=True)
    if sinks is None:
        output = kernel()
    else:  # a sink takes its share of the softmax from the keys
        output, sums = kernel(return_aux=AuxRequest(lse=True))
        output = output * (sums.lse - sinks[:, None]).sigmoid()[..., None].to(output.dtype)
    return output.transpose(1, 2).contiguous(), None


def _chain(length: int) -> Pack:
    positions, no_targets = torch.arange(length), torch.arange(0)
    return Pack(positions, positions, torch.full((length,), length), no_targets, no_targets, no_targets)


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)  # no two packs have the same length
