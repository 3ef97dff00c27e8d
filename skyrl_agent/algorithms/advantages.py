"""How much better than its group each episode did."""

import statistics
from collections.abc import Sequence

from skyrl_agent.algorithms.config import AlgorithmConfig
from skyrl_agent.algorithms.custom import custom_advantages
from skyrl_agent.episode import Episode


def grpo_advantages(rewards: Sequence[float], *, norm_by_std: bool) -> list[float]:
    # Exact zeros, whatever the rounding of the mean, so that the trainer can skip the group.
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    baseline = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + 1e-6 if norm_by_std else 1.0
    return [(reward - baseline) / scale for reward in rewards]


def rloo_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward minus the mean of the others."""
    centred = grpo_advantages(rewards, norm_by_std=False)
    return [advantage * len(rewards) / max(1, len(rewards) - 1) for advantage in centred]


def group_advantages(rewards: Sequence[float], episodes: Sequence[Episode], config: AlgorithmConfig) -> list[float]:
    match config.advantage_estimator:
        case "grpo":
            return grpo_advantages(rewards, norm_by_std=config.grpo_norm_by_std)
        case "rloo":
            return rloo_advantages(rewards)
        case "none":
            return [0.0] * len(rewards)
        case "reinforce++" | "gae":  # these have no baseline in the group, and go on from the reward in returns.py
            return list(rewards)
    return custom_advantages(rewards, episodes, config) if rewards else []
