"""The keys under `trainer.algorithm`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from skyrl_agent.algorithms.dynamic_sampling import DynamicSamplingConfig
from skyrl_agent.schema import Section

type LossReduction = Literal["token_mean", "sequence_mean", "seq_mean_token_sum_norm"]
type KLEstimator = Literal["k1", "k2", "k3"]


class OffPolicyCorrection(Section):
    tis_ratio_type: Annotated[
        Literal["token", "sequence"] | None, BeforeValidator(lambda value: None if value == "none" else value)
    ] = None
    """Truncated importance sampling: weigh the policy loss by min(trainer's probability / engine's, cap). With a
    staleness above 0 and no other correction, it is `token`."""
    token_tis_ratio_clip_high: PositiveFloat = 2.0
    """The cap for `token`."""
    sequence_tis_ratio_clip_high: PositiveFloat = 5.0
    """The cap for `sequence`, whose ratio is the product over an episode's tokens."""


class AlgorithmConfig(Section):
    max_seq_len: int = Field(default=8192, ge=2)
    """The context length, for the engine, the gateway, the harness and the trainer alike."""
    advantage_estimator: Literal["grpo"] = "grpo"
    """`grpo` is the reward minus its group's mean."""
    grpo_norm_by_std: bool = True
    """Also divide by the group's sample standard deviation plus 1e-6."""
    policy_loss_type: Literal["regular", "rollout_is"] = "regular"
    """`regular` is PPO's clipped loss. `rollout_is` weighs each token by its probability over the one that the engine
    recorded, and leaves out those beyond the clip range."""
    eps_clip_low: float = Field(default=0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 minus this."""
    eps_clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    loss_reduction: LossReduction = "token_mean"
    """Divide by the mini-batch's loss tokens, by episodes times own tokens, or by episodes times `max_seq_len`."""
    use_kl_loss: bool = True
    """Penalise distance from the starting model. Costs a frozen copy of it, and a forward pass."""
    kl_loss_coef: NonNegativeFloat = 0.001
    """The weight of that penalty."""
    kl_estimator_type: KLEstimator = "k3"
    """With d = log p - log p_ref: `k1` is d, `k2` is d²/2, `k3` is exp(-d) + d - 1, capped at 10."""
    overlong_buffer_len: NonNegativeInt | None = None
    """For advantages only, lower the reward of a reply that reaches into the last this many tokens before its limit:
    `max_generate_length`, or the end of the context. Off by default, and 512 if only the factor is set."""
    overlong_buffer_penalty_factor: NonNegativeFloat | None = None
    """The penalty grows linearly through that buffer, to this much at the limit. By default 1."""
    off_policy_correction: OffPolicyCorrection = OffPolicyCorrection()
    dynamic_sampling: DynamicSamplingConfig = DynamicSamplingConfig()

    @model_validator(mode="after")
    def _corrects_once(self) -> Self:
        if self.policy_loss_type == "rollout_is" and self.off_policy_correction.tis_ratio_type:
            raise ValueError(
                "policy_loss_type=rollout_is already corrects for the engine, and TIS would do it twice. "
                "Set trainer.algorithm.off_policy_correction.tis_ratio_type=null."
            )
        return self

    @property
    def overlong_buffer(self) -> int:
        if self.overlong_buffer_len is None:
            return 512 if self.overlong_buffer_penalty_factor else 0
        return self.overlong_buffer_len

    @property
    def needs_reference(self) -> bool:
        return self.use_kl_loss and self.kl_loss_coef > 0
