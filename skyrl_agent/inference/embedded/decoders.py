"""Turns growing sequences into next-token logits, keeping their keys and values between steps."""

from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, Protocol, override

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from skyrl_agent.inference.config import EngineConfig
from skyrl_agent.inference.embedded.attention import AttentionPlan, QuerySpan, pooled_layers
from skyrl_agent.inference.embedded.forward import create_forward_pass
from skyrl_agent.inference.embedded.linear_attention import RecurrentStates
from skyrl_agent.models.architectures import has_batch_rope, head_width, is_hybrid, is_listed
from skyrl_agent.tokens import ROOT, common_prefix_length

_SEPARATE_CONTEXTS = 4  # at once, in a SeparateDecoder: more would cost memory and gain no speed


@dataclass(eq=False)
class DecodeSequence:
    """A prompt and what has been sampled after it so far."""

    token_ids: list[int]
    max_length: int


class Decoder(Protocol):
    computed_tokens: int
    """How many tokens have gone through the model."""

    def admit(self, context: DecodeSequence) -> bool:
        """Set memory aside for `context`, unless the others must finish first."""

    def step(self, contexts: Sequence[DecodeSequence]) -> tuple[Tensor, dict[DecodeSequence, int]]:
        """One forward pass. Returns logits, and the row of each context that has reached its last token."""

    def release(self, context: DecodeSequence) -> None: ...

    def forget(self) -> None:
        """Drop every cached key and value. Admitted contexts compute theirs again."""


def create_decoder(model: PreTrainedModel, config: EngineConfig, max_seq_len: int) -> Decoder:
    if not is_listed(model.config) or has_batch_rope(model.config):
        return SeparateDecoder(model)
    kind = HybridDecoder if is_hybrid(model.config) else SharedDecoder
    return kind(model, config, max_seq_len, _cache_bytes(config, model.device))


class SharedDecoder:
    """Batches all contexts into one pass, and computes a token once however many contexts lead to it."""

    def __init__(self, model: PreTrainedModel, config: EngineConfig, max_seq_len: int, cache_bytes: int) -> None:
        self.computed_tokens = 0
        self._forward = create_forward_pass(model)
        self._token_budget = config.max_num_batched_tokens or 2048
        sizes = model.config.get_text_config()
        self._heads_per_key = sizes.num_attention_heads // sizes.num_key_value_heads
        width, layers = head_width(sizes), pooled_layers(sizes, sizes.num_hidden_layers)
        slot_bytes = max(1, layers) * 2 * sizes.num_key_value_heads * width * model.dtype.itemsize
        affordable = cache_bytes // slot_bytes
        self._capacity = max(max_seq_len, min(affordable, max_seq_len * config.max_num_seqs))
        shape = (layers, 2, sizes.num_key_value_heads, self._capacity, width)
        self._pool = torch.empty(shape, dtype=model.dtype, device=model.device)
        self._cache = PrefixCache(self._capacity)
        self._slots: dict[DecodeSequence, array[int]] = {}
        self._prompts: dict[DecodeSequence, list[int]] = {}
        self._sorted_prompts: list[list[int]] = []
        self._reserved = 0

    def admit(self, context: DecodeSequence) -> bool:
        # Reserving the worst case means that no running request is ever evicted.
        prompt = list(context.token_ids)
        index = bisect_left(self._sorted_prompts, prompt)
        needed = context.max_length - self._shared_with_others(prompt, index)
        if self._reserved + needed > self._capacity:
            return False
        self._reserved += needed
        self._sorted_prompts.insert(index, prompt)
        self._prompts[context], self._slots[context] = prompt, array("q")
        return True

    def _shared_with_others(self, prompt: list[int], index: int) -> int:
        """The most that it shares with any admitted prompt, which is with one beside its place among them."""
        neighbours = self._sorted_prompts[max(0, index - 1) : index + 1]
        return max((common_prefix_length(prompt, other) for other in neighbours), default=0)

    def step(self, contexts: Sequence[DecodeSequence]) -> tuple[Tensor, dict[DecodeSequence, int]]:
        spans: list[QuerySpan] = []
        token_ids: list[int] = []
        positions: list[int] = []
        row_of_slot: dict[int, int] = {}
        last_rows: dict[DecodeSequence, int] = {}
        for context in contexts:
            slots = self._slots[context]
            queries = self._advance(context, budget=self._token_budget - len(token_ids))
            is_whole = len(slots) == len(context.token_ids)
            if is_whole and not queries and slots[-1] not in row_of_slot:
                queries = 1  # all of it is cached, but logits are not
            if queries:
                spans.append(QuerySpan(np.array(slots), queries, first_row=len(token_ids)))
                for position in range(len(slots) - queries, len(slots)):
                    row_of_slot[slots[position]] = len(token_ids)
                    token_ids.append(context.token_ids[position])
                    positions.append(position)
            if is_whole:
                last_rows[context] = row_of_slot[slots[-1]]

        self.computed_tokens += len(token_ids)
        wanted = {row: index for index, row in enumerate(dict.fromkeys(last_rows.values()))}
        inputs = torch.tensor([token_ids, positions], device=self._pool.device)
        logits = self._forward(
            inputs[0], inputs[1], AttentionPlan(self._pool, spans, self._heads_per_key), list(wanted)
        )
        return logits, {context: wanted[row] for context, row in last_rows.items()}

    def _advance(self, context: DecodeSequence, budget: int) -> int:
        """Take the context's cached tokens and up to `budget` new ones. Returns how many are new."""
        slots = self._slots[context]
        slots.extend(self._cache.follow(slots[-1] if slots else ROOT, context.token_ids[len(slots) :]))
        new_ids = context.token_ids[len(slots) : len(slots) + max(0, budget)]
        for token in new_ids:
            slots.append(self._cache.extend(slots[-1] if slots else ROOT, token))
        return len(new_ids)

    def release(self, context: DecodeSequence) -> None:
        prompt = self._prompts.pop(context)
        index = bisect_left(self._sorted_prompts, prompt)
        del self._sorted_prompts[index]
        self._reserved -= context.max_length - self._shared_with_others(prompt, index)
        if slots := self._slots.pop(context):
            self._cache.release(slots[-1])

    def forget(self) -> None:
        self._cache = PrefixCache(self._capacity)
        self._slots = {context: array("q") for context in self._slots}


class HybridDecoder(SharedDecoder):
    """Batches all contexts into one pass, for a model with layers of linear attention.

    Their state exists only at a context's end, so a prefix is reused only where an earlier request ended, as when an
    episode goes on to its next turn. The states take half of the cache's memory.
    """

    def __init__(self, model: PreTrainedModel, config: EngineConfig, max_seq_len: int, cache_bytes: int) -> None:
        super().__init__(model, config, max_seq_len, cache_bytes // 2)
        self._states = RecurrentStates(model, cache_bytes // 2, config.max_num_seqs)
        self._rows: dict[DecodeSequence, int] = {}
        self._ended: dict[tuple[int, ...], int] = {}  # the tokens that a state has read -> its row; the oldest first

    @override
    def admit(self, context: DecodeSequence) -> bool:
        return len(self._slots) < self._states.capacity and super().admit(context)

    @override
    def step(self, contexts: Sequence[DecodeSequence]) -> tuple[Tensor, dict[DecodeSequence, int]]:
        self._states.begin_pass()
        return super().step(contexts)

    @override
    def _advance(self, context: DecodeSequence, budget: int) -> int:
        """Take up to `budget` tokens. Those that the pool has are computed too, since the state must read them."""
        if budget <= 0:
            return 0
        slots = self._slots[context]
        if context not in self._rows:
            self._rows[context] = self._resume(context)
        new_ids = context.token_ids[len(slots) : len(slots) + budget]
        slots.extend(cached := self._cache.follow(slots[-1] if slots else ROOT, new_ids))
        for token in new_ids[len(cached) :]:
            slots.append(self._cache.extend(slots[-1] if slots else ROOT, token))
        self._states.add_to_pass(self._rows[context], len(new_ids))
        return len(new_ids)

    def _resume(self, context: DecodeSequence) -> int:
        """Take over the state of the longest ended context that this one continues, or else a blank state."""
        known = tuple(context.token_ids[: min(self._cache.known(context.token_ids), len(context.token_ids) - 1)])
        continued = (
            ids for ids in self._ended if known[len(ids) - 1 : len(ids)] == ids[-1:] and known[: len(ids)] == ids
        )
        if longest := max(continued, key=len, default=None):
            self._slots[context].extend(self._cache.follow(ROOT, longest))
            return self._ended.pop(longest)
        if not self._states.has_free_row:
            self._states.free(self._ended.pop(next(iter(self._ended))))
        return self._states.blank()

    @override
    def release(self, context: DecodeSequence) -> None:
        if (row := self._rows.pop(context, None)) is not None:
            read = tuple(context.token_ids[: len(self._slots[context])])
            if self._ended.setdefault(read, row) != row:
                self._states.free(row)
        super().release(context)

    @override
    def forget(self) -> None:
        for row in (*self._rows.values(), *self._ended.values()):
            self._states.free(row)
        self._rows, self._ended = {}, {}
        super().forget()


class PrefixCache:
    """Maps tokens to slots of the key-value pool, as a trie over every context that has been computed.

    A slot holds one token in one context. When slots run out, the least recently used branch gives them up.
    """

    def __init__(self, capacity: int) -> None:
        self._free = list(range(capacity - 1, -1, -1))
        self._slots: dict[tuple[int, int], int] = {}  # (parent slot, token) -> slot
        self._keys: dict[int, tuple[int, int]] = {}
        self._users: Counter[int] = Counter()  # children, plus sequences that end here
        self._unused: OrderedDict[int, None] = OrderedDict()

    def known(self, token_ids: Sequence[int]) -> int:
        """Count the leading tokens that are cached."""
        slot: int = ROOT
        for count, token in enumerate(token_ids):
            if (slot := self._slots.get((slot, token), ROOT)) == ROOT:
                return count
        return len(token_ids)

    def follow(self, tip: int, token_ids: Iterable[int]) -> list[int]:
        """Move a sequence that ends at `tip` on, for as long as its tokens are cached. Returns their slots."""
        slots: list[int] = []
        end = tip
        for token in token_ids:
            if (slot := self._slots.get((end, token))) is None:
                break
            slots.append(end := slot)
        if slots:
            self._users[end] += 1
            self._unused.pop(end, None)
            self.release(tip)
        return slots

    def extend(self, tip: int, token: int) -> int:
        """Move it on by a token that is not cached. Returns a slot that is yet to be filled."""
        slot = self._free.pop() if self._free else self._evict()
        self._slots[tip, token] = slot
        self._keys[slot] = (tip, token)
        self._users[slot] = 1  # and `tip` has a child in place of the sequence
        return slot

    def release(self, tip: int) -> None:
        """Note that a sequence no longer ends at `tip`. Its tokens stay cached until their slots are needed."""
        self._users[tip] -= 1
        if tip != ROOT and not self._users[tip]:
            self._unused[tip] = None

    def _evict(self) -> int:
        slot, _ = self._unused.popitem(last=False)
        parent, token = self._keys.pop(slot)
        del self._slots[parent, token]
        self.release(parent)
        if parent in self._unused:  # as old as the child that kept it
            self._unused.move_to_end(parent, last=False)
        return slot


@dataclass
class _OwnCache:
    length: int = 0
    past: Any = None


@dataclass
class SeparateDecoder:
    """Runs each context alone, with the model's own cache, for the architectures that are not listed."""

    model: PreTrainedModel
    computed_tokens: int = 0
    _caches: dict[DecodeSequence, _OwnCache] = field(default_factory=dict)

    def admit(self, context: DecodeSequence) -> bool:
        if len(self._caches) >= _SEPARATE_CONTEXTS:
            return False
        self._caches[context] = _OwnCache()
        return True

    def step(self, contexts: Sequence[DecodeSequence]) -> tuple[Tensor, dict[DecodeSequence, int]]:
        return torch.stack([self._logits(context) for context in contexts]), {c: i for i, c in enumerate(contexts)}

    def _logits(self, context: DecodeSequence) -> Tensor:
        cache = self._caches[context]
        new_ids = torch.tensor([context.token_ids[cache.length :]], device=self.model.device)
        self.computed_tokens += new_ids.numel()
        name = "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"  # its older name
        output = self.model(input_ids=new_ids, use_cache=True, logits_to_keep=1, **{name: cache.past})
        # A model that keeps its state under another name is given its whole context each time.
        cache.past = getattr(output, name, None)
        cache.length = 0 if cache.past is None else len(context.token_ids)
        logits: Tensor = output.logits[0, -1]
        return logits

    def release(self, context: DecodeSequence) -> None:
        del self._caches[context]

    def forget(self) -> None:
        self._caches = {context: _OwnCache() for context in self._caches}


def _cache_bytes(config: EngineConfig, device: torch.device) -> int:
    if config.kv_cache_gb:
        return int(config.kv_cache_gb * 1e9)
    return int(0.15 * torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else 10**9
