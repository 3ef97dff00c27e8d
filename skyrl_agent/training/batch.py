"""Turns episodes into mini-batches: token sequences, with an advantage and a loss weight for each sampled token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, chain

import torch
from torch import Tensor

from skyrl_agent.algorithms.advantages import group_advantages, shaped_reward
from skyrl_agent.algorithms.config import AlgorithmConfig
from skyrl_agent.algorithms.losses import token_weight
from skyrl_agent.episode import Group, Limit
from skyrl_agent.tokens import TokenTree
from skyrl_agent.training.packing import TokenSequence


@dataclass
class Sample:
    """Holds an episode to train on. Each tensor has a value for each sampled token, in the order of sampling."""

    tree: TokenTree
    advantage: float
    """Where the estimator gives each token its own, this is the reward that they come from."""
    token_advantages: Tensor | None = None
    values: Tensor | None = None
    """The critic's, before the step."""
    returns: Tensor | None = None
    teacher_logprobs: Tensor | None = None

    @property
    def has_advantage(self) -> bool:
        return self.advantage != 0 if self.token_advantages is None else bool(self.token_advantages.any())


@dataclass(frozen=True)
class MiniBatch:
    """Holds the data of one optimizer step. Each tensor has a value for each target of `sequences`."""

    sequences: list[TokenSequence]
    advantages: Tensor
    weights: Tensor
    """The loss is the sum of each target's loss times its weight."""
    rollout_logprobs: Tensor
    episodes: Tensor
    """The number of each target's episode."""
    is_on_policy: Tensor
    """Whether the target's whole episode was sampled from the trainer's present weights."""
    values: Tensor | None = None
    returns: Tensor | None = None
    teacher_logprobs: Tensor | None = None


def samples_of(
    group: Group, config: AlgorithmConfig, *, mask_overlong: bool, max_reply_tokens: int | None = None
) -> list[Sample]:
    """Gives a group's episodes their advantages.

    Failed episodes are left out of everything. Masked ones set the group's baseline, and then are left out.
    """
    graded = group.graded
    rewards = [shaped_reward(episode, config, max_reply_tokens) for episode in graded]
    return [
        Sample(episode.tree, advantage)
        for episode, advantage in zip(graded, group_advantages(rewards, graded, config), strict=True)
        if episode.tree.sampled_count and not (mask_overlong and episode.verdict.limit is Limit.CONTEXT)
    ]


def build_mini_batches(
    groups: Sequence[Sequence[Sample]], size: int | None, config: AlgorithmConfig, version: int, *, keeps_all: bool
) -> list[MiniBatch]:
    """Builds a mini-batch from every `size` groups, and leaves out any that has nothing to train on."""
    parts = (list(chain(*part)) for part in batched(groups, size or len(groups) or 1))
    built = (build_mini_batch(part, config, version, keeps_all=keeps_all) for part in parts)
    return [batch for batch in built if batch.sequences]


def build_mini_batch(
    samples: Sequence[Sample], config: AlgorithmConfig, version: int, *, keeps_all: bool = False
) -> MiniBatch:
    """Builds one mini-batch. Unless it `keeps_all`, samples with no advantage count only in the denominators."""
    tokens = sum(sample.tree.sampled_count for sample in samples)
    needed = [sample for sample in samples if keeps_all or sample.has_advantage]
    sequences, places = sequences_of([sample.tree for sample in needed], as_sampled=True)
    order = torch.tensor(places, dtype=torch.long)
    logprobs = [logprob for sample in needed for reply in sample.tree.replies() for logprob in reply.logprobs]
    counts = [sample.tree.sampled_count for sample in needed]
    weights = [
        token_weight(
            config.loss_reduction, own_tokens=own, tokens=tokens, episodes=len(samples), max_seq_len=config.max_seq_len
        )
        for own in counts
    ]
    episodes = torch.repeat_interleave(torch.tensor(counts, dtype=torch.long))

    def by_target(parts: list[Tensor | None]) -> Tensor | None:
        present = [part for part in parts if part is not None]
        return torch.cat(present).float()[order] if present else None

    if (advantages := by_target([sample.token_advantages for sample in needed])) is None:
        advantages = torch.tensor([sample.advantage for sample in needed], dtype=torch.float32)[episodes]
    return MiniBatch(
        sequences,
        advantages=advantages,
        weights=torch.tensor(weights, dtype=torch.float32)[episodes],
        rollout_logprobs=torch.tensor(logprobs, dtype=torch.float32)[order],
        episodes=episodes,
        is_on_policy=torch.tensor([sample.tree.versions == {version} for sample in needed], dtype=torch.bool)[episodes],
        values=by_target([sample.values for sample in needed]),
        returns=by_target([sample.returns for sample in needed]),
        teacher_logprobs=by_target([sample.teacher_logprobs for sample in needed]),
    )


def sequences_of(trees: Sequence[TokenTree], *, as_sampled: bool = False) -> tuple[list[TokenSequence], list[int]]:
    """Flattens trees into one sequence for each branch. A sampled token is a target of the first that holds it.

    Also returns, for each target, its place among all the trees' sampled tokens in the order of sampling.
    `as_sampled` gives each target the ids that top-k and top-p kept, in place of the whole vocabulary.
    """
    sequences: list[TokenSequence] = []
    order: list[int] = []
    for tree in trees:
        unclaimed, place = {}, len(order)
        for index, segment in enumerate(tree.segments):
            if segment.sampled:
                unclaimed[index] = range(place, place := place + len(segment.token_ids))
        for leaf in tree.leaves():
            token_ids: list[int] = []
            positions: list[int] = []
            kept: list[Sequence[int]] = []
            for index in tree.path(leaf):
                places = unclaimed.pop(index, range(0))
                positions += range(len(token_ids), len(token_ids) + len(places))
                order += places
                if as_sampled and places:
                    kept += tree.segments[index].kept_ids or [()] * len(places)
                token_ids += tree.segments[index].token_ids
            if positions:
                first = len(order) - len(positions)
                sequences.append(TokenSequence(token_ids[: positions[-1] + 1], positions, first, kept))
    return sequences, order


def flat_tokens(trees: Sequence[TokenTree]) -> int:
    """Counts the tokens that a trainer with no prefix trees would compute."""
    return sum(
        len(tree.segments[index].token_ids) for tree in trees for leaf in tree.leaves() for index in tree.path(leaf)
    )
