"""Packs token sequences into prefix trees, so that a token which several of them share is computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from skyrl_agent.tokens import common_prefix_length

_LARGE_PASS_COST = 1.2  # of a token in a pass too large for the processor's caches, against one in a small pass


@dataclass(frozen=True)
class TokenSequence:
    """Holds a flat sequence, and says which of its tokens are targets: those whose log-probability is wanted."""

    token_ids: list[int]
    positions: list[int]
    """Where the targets are, in rising order. The last token is one, and the first is not."""
    first_index: int = 0
    """A batch numbers its targets through all its sequences, and this is the number of this sequence's first."""
    kept_ids: Sequence[Sequence[int]] = ()
    """For each target, the ids that its probability is normalised over. Where there are none, that is all of them."""


@dataclass(frozen=True)
class KeptSets:
    """Holds the `kept_ids` of a pack's targets, end to end."""

    token_ids: Tensor
    sizes: Tensor
    """For each target, how many of them are its own."""


@dataclass(frozen=True, eq=False)
class SharedPrefix:
    """Holds tokens that several packs continue. They go forward once before those packs, and backward once after."""

    token_ids: Tensor


@dataclass(frozen=True)
class Pack:
    """Holds one forward pass: a forest of tokens in depth-first order, and the targets that it predicts."""

    token_ids: Tensor
    positions: Tensor
    """Each token's depth in its tree."""
    subtree_ends: Tensor
    """Token j attends to token i exactly when i <= j < subtree_ends[i]."""
    indices: Tensor
    """Each target's number in the batch."""
    rows: Tensor
    """For each target, the token whose output predicts it. Targets may share a row, and are never merged."""
    targets: Tensor
    prefix: SharedPrefix | None = None
    kept: KeptSets | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def is_flat(self) -> bool:
        return bool((self.subtree_ends == len(self)).all())


@dataclass(frozen=True)
class PackedBatch:
    """Holds the tokens that a backend is given."""

    packs: list[Pack]
    size: int
    """The number of targets, and so the length of every tensor that goes with the batch."""
    temperature: float = 1.0
    """The logits are divided by it."""

    @property
    def computed_tokens(self) -> int:
        return _computed_tokens(self.packs)


@dataclass(frozen=True)
class PassCost:
    """Estimates the time of a pass, in units of one token's trip through the linear layers."""

    attention_width: float = math.inf
    """The number of keys at which a token's attention costs as much as that trip."""
    overhead: float = 0
    cached_tokens: int | None = None
    """How many fit the processor's caches. A tree of over twice as many is cut into packs on a shared prefix."""

    def of(self, pack: Pack) -> float:
        return self.overhead + len(pack) + int(pack.positions.sum()) / self.attention_width


@dataclass(frozen=True)
class Packer:
    """Packs batches in the way that suits one model on one backend."""

    token_budget: int
    """The most tokens in a pack. A longer sequence goes alone."""
    uses_trees: bool = True
    cost: PassCost = PassCost()
    data_parallel_size: int = 1
    """How many packs the backend computes at once."""

    def pack(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> PackedBatch:
        packs = self._balanced_trees(sequences) if self.uses_trees else [_merge([each]) for each in sequences]
        return PackedBatch(packs, sum(len(each.positions) for each in sequences), temperature)

    def shares(self, packs: Sequence[Pack]) -> list[list[Pack]]:
        """Divides packs among the data-parallel groups. Those wait for each other, so like packs run together."""
        if self.data_parallel_size == 1:
            return [list(packs)]  # those on one prefix stay together
        ordered = sorted(packs, key=self.cost.of, reverse=True)
        return [ordered[group :: self.data_parallel_size] for group in range(self.data_parallel_size)]

    def _balanced_trees(self, sequences: Sequence[TokenSequence]) -> list[Pack]:
        """Makes the largest trees that fit, or smaller ones where those would leave groups idle."""
        packs = self._trees(sequences, self.token_budget)
        if not 0 < len(packs) < self.data_parallel_size:
            return packs
        even_share = math.ceil(1.25 * sum(map(len, packs)) / self.data_parallel_size)
        smaller = self._trees(sequences, min(self.token_budget, even_share))
        return min(packs, smaller, key=lambda option: sum(map(self.cost.of, self.shares(option)[0])))

    def _trees(self, sequences: Sequence[TokenSequence], token_budget: int) -> list[Pack]:
        return [pack for members in _grouped(sequences, token_budget) for pack in _cut_to_cache(members, self.cost)]


def _grouped(sequences: Sequence[TokenSequence], token_budget: int) -> list[list[TokenSequence]]:
    """Groups sequences into trees. In sorted order each shares most with the one before, and joins it if that fits."""
    groups: list[list[TokenSequence]] = []
    size = 0
    for sequence in sorted(sequences, key=lambda sequence: sequence.token_ids):
        alone = len(sequence.token_ids) - 1
        if groups:
            together = size + alone - common_prefix_length(_inputs(groups[-1][-1]), _inputs(sequence))
            if together == size or together <= token_budget:
                groups[-1].append(sequence)
                size = together
                continue
        groups.append([sequence])
        size = alone
    return groups


def _cut_to_cache(members: list[TokenSequence], cost: PassCost) -> list[Pack]:
    """Makes one pack of `members`, or several small ones on shared prefixes if that is quicker."""
    whole = _merge(members)
    if not cost.cached_tokens or len(whole) <= 2 * cost.cached_tokens or whole.is_flat:
        return [whole]
    runs: list[tuple[int, list[list[TokenSequence]]]] = []  # the length of a prefix, and the pieces on it
    for piece in _grouped(members, cost.cached_tokens):
        # A prefix predicts no target, so it ends before the first row that does.
        length = min(sequence.positions[0] - 1 for sequence in piece)
        length = min(length, common_prefix_length(piece[0].token_ids, piece[-1].token_ids))
        if runs:
            before, pieces = runs[-1]
            shared = min(before, length, common_prefix_length(pieces[0][0].token_ids, piece[0].token_ids))
            if shared * len(pieces) > max(before * (len(pieces) - 1), cost.overhead):
                runs[-1] = (shared, [*pieces, piece])
                continue
        runs.append((length, [piece]))
    packs: list[Pack] = []
    for length, pieces in runs:
        prefix = SharedPrefix(torch.tensor(pieces[0][0].token_ids[:length])) if len(pieces) > 1 else None
        packs += [_after_prefix(_merge(piece), prefix) for piece in pieces]
    passes = len(packs) + sum(len(pieces) > 1 for _, pieces in runs)
    is_quicker = _computed_tokens(packs) + passes * cost.overhead < _LARGE_PASS_COST * (len(whole) + cost.overhead)
    return packs if is_quicker else [whole]


def _after_prefix(pack: Pack, prefix: SharedPrefix | None) -> Pack:
    cut = len(prefix.token_ids) if prefix else 0
    ends, rows = pack.subtree_ends[cut:] - cut, pack.rows - cut
    token_ids, positions = pack.token_ids[cut:], pack.positions[cut:]
    return replace(pack, token_ids=token_ids, positions=positions, subtree_ends=ends, rows=rows, prefix=prefix)


def _computed_tokens(packs: Sequence[Pack]) -> int:
    return sum(map(len, packs)) + sum(len(prefix.token_ids) for prefix in {pack.prefix for pack in packs} if prefix)


def _inputs(sequence: TokenSequence) -> list[int]:
    return sequence.token_ids[:-1]  # the last token is only ever a target


def _merge(sequences: Sequence[TokenSequence]) -> Pack:
    """Merges sorted sequences into one pack."""
    token_ids: list[int] = []
    positions: list[int] = []
    subtree_ends: list[int] = []
    indices: list[int] = []
    rows: list[int] = []
    targets: list[int] = []
    path: list[int] = []  # the rows of the latest sequence, whose subtrees are still open

    def close_from(depth: int) -> None:
        for row in path[depth:]:
            subtree_ends[row] = len(token_ids)
        del path[depth:]

    for sequence in sequences:
        inputs = _inputs(sequence)
        shared = common_prefix_length([token_ids[row] for row in path], inputs)
        if shared < len(inputs):
            close_from(shared)
            path += range(len(token_ids), len(token_ids) + len(inputs) - shared)
            token_ids += inputs[shared:]
            positions += range(shared, len(inputs))
            subtree_ends += [0] * (len(inputs) - shared)
        indices += range(sequence.first_index, sequence.first_index + len(sequence.positions))
        rows += (path[position - 1] for position in sequence.positions)
        targets += (sequence.token_ids[position] for position in sequence.positions)
    close_from(0)
    pack = Pack(*(torch.tensor(values) for values in (token_ids, positions, subtree_ends, indices, rows, targets)))  # type: ignore[arg-type]
    return replace(pack, kept=_kept_sets(sequences))


def _kept_sets(sequences: Sequence[TokenSequence]) -> KeptSets | None:
    if not any(any(sequence.kept_ids) for sequence in sequences):
        return None
    sets = [kept for sequence in sequences for kept in sequence.kept_ids or [()] * len(sequence.positions)]
    return KeptSets(torch.tensor(list(chain(*sets)), dtype=torch.int32), torch.tensor(list(map(len, sets))))
