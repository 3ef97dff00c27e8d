"""Losses. Every tensor holds one value for each sampled token."""

import torch
from torch import Tensor

from skyrl_agent.algorithms.config import AlgorithmConfig, KLEstimator, LossReduction, OffPolicyCorrection

_MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
_MAX_K3 = 10.0


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """PPO's loss for each token, and whether clipping took its gradient away."""
    ratio = _bounded_exp(logprobs - old_logprobs)
    unclipped = -ratio * advantages
    clipped = -ratio.clamp(1 - config.eps_clip_low, 1 + config.eps_clip_high) * advantages
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def dual_clip_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """PPO's, capped where a bad token has become far more likely."""
    losses, is_clipped = clipped_policy_loss(logprobs, old_logprobs, advantages, config)
    cap = -config.clip_ratio_c * advantages
    is_capped = (advantages < 0) & (losses > cap)
    return torch.where(is_capped, cap, losses), is_clipped | is_capped


def gspo_loss(
    logprobs: Tensor, mean_log_ratios: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """PPO's, with the ratio of each token's whole episode.

    The gradient goes through the token's own log-probability, so an episode may be split over passes. Summed over
    an episode with one advantage, it is the gradient of the episode's ratio.
    """
    return clipped_policy_loss(logprobs - logprobs.detach(), -mean_log_ratios, advantages, config)


def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """REINFORCE, weighed by the capped ratio. A token at the cap keeps its gradient."""
    ratio, cap = _bounded_exp(logprobs.detach() - old_logprobs), config.cispo_ratio_clip_high
    return -ratio.clamp(max=cap) * advantages * logprobs, ratio > cap


def rollout_is_loss(
    logprobs: Tensor, rollout_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """REINFORCE, weighed by the ratio to the engine's recorded probability, and zero where that is out of range."""
    ratio = _bounded_exp(logprobs.detach() - rollout_logprobs)
    is_clipped = (ratio < 1 - config.eps_clip_low) | (ratio > 1 + config.eps_clip_high)
    return -ratio.masked_fill(is_clipped, 0) * advantages * logprobs, is_clipped


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """Half the squared error, or that of the value clipped around its old one if that is worse."""
    errors = (values - returns).square()
    bounded = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    clipped = (bounded - returns).square()
    is_clipped = clipped > errors
    return torch.where(is_clipped, clipped, errors) / 2, is_clipped


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, estimator: KLEstimator) -> Tensor:
    difference = logprobs - reference_logprobs
    match estimator:
        case "k1":
            return difference
        case "k2":
            return difference.square() / 2
        case "k3":
            return (_bounded_exp(-difference) + difference - 1).clamp(max=_MAX_K3)


def tis_weights(
    old_logprobs: Tensor, rollout_logprobs: Tensor, episodes: Tensor, config: OffPolicyCorrection
) -> Tensor:
    """Corrects for sampling from the engine rather than the trainer. `episodes` numbers each token's episode."""
    log_ratio = old_logprobs - rollout_logprobs
    match config.tis_ratio_type:
        case None:
            return torch.ones_like(log_ratio)
        case "token":
            return _bounded_exp(log_ratio).clamp(max=config.token_tis_ratio_clip_high)
        case "sequence":
            totals = log_ratio.new_zeros(int(episodes.max()) + 1).index_add_(0, episodes, log_ratio)
            return _bounded_exp(totals[episodes]).clamp(max=config.sequence_tis_ratio_clip_high)


def token_weight(reduction: LossReduction, *, own_tokens: int, tokens: int, episodes: int, max_seq_len: int) -> float:
    """What one token of an episode with `own_tokens` counts for, in a mini-batch of `episodes` and `tokens`."""
    match reduction:
        case "token_mean":
            return 1 / tokens
        case "sequence_mean":
            return 1 / (episodes * own_tokens)
        case "seq_mean_token_sum_norm":
            return 1 / (episodes * max_seq_len)


def _bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
