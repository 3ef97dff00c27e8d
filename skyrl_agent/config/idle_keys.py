"""Finds overrides that do nothing. They are not refused, as scripts often tune a feature and turn it off."""

from collections.abc import Iterator, Mapping
from typing import Any

from skyrl_agent.config.sections import TrainerConfig
from skyrl_agent.schema import is_under

_CORRECTION = "algorithm.off_policy_correction"


def idle_overrides(overrides: Mapping[str, Any], trainer: TrainerConfig) -> Iterator[str]:
    """A sentence for each."""
    algorithm, tis = trainer.algorithm, trainer.algorithm.off_policy_correction.tis_ratio_type
    switches = {
        # What turns a feature on: whether it is on, and the keys or sections that only it reads. All under `trainer`.
        "fully_async.enabled=true": (trainer.fully_async.enabled, ["fully_async.max_staleness_steps"]),
        "curriculum.enabled=true": (trainer.curriculum.enabled, ["curriculum"]),
        "policy.model.lora.rank above 0": (trainer.policy.model.lora.rank, ["policy.model.lora"]),
        "algorithm.use_kl_loss=true": (
            algorithm.use_kl_loss,
            ["algorithm.kl_loss_coef", "algorithm.kl_estimator_type"],
        ),
        "algorithm.overlong_buffer_len above 0": (
            algorithm.overlong_buffer_len != 0,
            ["algorithm.overlong_buffer_penalty_factor"],
        ),
        "algorithm.dynamic_sampling.type=filter": (algorithm.dynamic_sampling.type, ["algorithm.dynamic_sampling"]),
        f"{_CORRECTION}.tis_ratio_type=token": (tis == "token", [f"{_CORRECTION}.token_tis_ratio_clip_high"]),
        f"{_CORRECTION}.tis_ratio_type=sequence": (tis == "sequence", [f"{_CORRECTION}.sequence_tis_ratio_clip_high"]),
    }
    for switch, (is_on, options) in switches.items():
        for key in () if is_on else overrides:
            name = key.removeprefix("trainer.")
            if is_under(name, tuple(options)) and not switch.startswith(name):
                yield f"{key} has no effect without trainer.{switch}."
    if tis and overrides.get(key := f"trainer.{_CORRECTION}.tis_ratio_type", tis) != tis:
        yield f"{key} stays at {tis}: with a staleness above 0, older weights' tokens need a correction."
