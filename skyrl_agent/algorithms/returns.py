"""Advantages that differ from token to token.

An episode is its sampled tokens in the order of sampling, whichever branch each reply is on, and the reward comes at
the last. Observations are no steps: they are neither discounted over nor valued.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def discounted_returns(reward: float, tokens: int, gamma: float) -> Tensor:
    return reward * torch.tensor(gamma, dtype=torch.float64) ** torch.arange(tokens - 1, -1, -1)


def gae_advantages(reward: float, values: Tensor, gamma: float, lambd: float) -> Tensor:
    """`values` has the critic's estimate before each token."""
    values = values.double()
    sums = torch.cat([gamma * values[1:], values.new_tensor([reward])]) - values
    # Each round doubles the number of later errors that a sum holds, so a long episode needs no loop over tokens.
    reach = 1
    while reach < len(sums):
        sums[:-reach] += (gamma * lambd) ** reach * sums[reach:]
        reach *= 2
    return sums


def whitened(episodes: Sequence[Tensor]) -> list[Tensor]:
    """To a mean of 0 and a sample variance of 1, over all their tokens."""
    if not episodes:
        return []
    values = torch.cat(list(episodes))
    if (values == values[0]).all():  # exact zeros, so that the trainer can skip them
        return [torch.zeros_like(episode) for episode in episodes]
    mean, scale = values.mean(), (values.var() + 1e-8).sqrt()
    return [(episode - mean) / scale for episode in episodes]
