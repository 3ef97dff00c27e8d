"""Handles SkyRL's keys that have no field here, and warns of overrides that have no effect."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from skyrl_agent.config.sections import TrainerConfig
from skyrl_agent.errors import UserError
from skyrl_agent.inputs.schema import is_under

logger = logging.getLogger(__name__)


_ENGINE = "generator.inference_engine."

_SPELLINGS = {
    "generator.num_inference_engines": _ENGINE + "num_engines",
    "generator.inference_engine_tensor_parallel_size": _ENGINE + "tensor_parallel_size",
    **{
        f"generator.{name}": _ENGINE + name
        for name in (
            "backend",
            "served_model_name",
            "gpu_memory_utilization",
            "engine_init_kwargs",
            "run_engines_locally",
            "weight_sync_backend",
        )
    },
    _ENGINE + "async_engine": "generator.async_engine",
    _ENGINE + "enable_http_endpoint": "generator.enable_http_endpoint",
    "harbor_trial_config.agent.kwargs.max_turns": "generator.max_turns",
    # These two are not the engine's alone: the gateway, the harness and the trainer need them too.
    _ENGINE + "engine_init_kwargs.max_model_len": "trainer.algorithm.max_seq_len",
    _ENGINE + "engine_init_kwargs.chat_template": "generator.gateway.chat_template",
}

_ALWAYS: dict[str, tuple[tuple[Any, ...], str]] = {
    # key: (the values that describe what we do, why another cannot be honoured)
    "generator.batched": ((False,), "every episode runs on its own"),
    "generator.step_wise_trajectories": ((True,), "every turn is recorded in its true context"),
    "generator.merge_stepwise_output": ((True,), "turns that share a history are always merged"),
    "generator.async_engine": ((True,), "engines are always asynchronous"),
    "generator.enable_http_endpoint": ((True,), "harnesses always reach the model over HTTP"),
    **dict.fromkeys(
        ("generator.sampling_params.logprobs", "generator.eval_sampling_params.logprobs"),
        ((0, 1, None), "the sampled token's log-probability is all that is recorded"),
    ),
    "generator.use_conversation_multi_turn": ((True,), "an observation is always a message of its own"),
    **dict.fromkeys(
        ("generator.sampling_params.stop", "generator.eval_sampling_params.stop"),
        ((None, ["</search>", "</answer>"], ["</sql>", "</solution>"]), "each environment sets its own stop texts"),
    ),
    "trainer.strategy": (("fsdp", "fsdp2"), "Megatron and DeepSpeed are not supported"),
    "trainer.fully_async.clear_kv_cache_on_weight_sync": ((True,), "a token must come from one version of the weights"),
}

_UNSUPPORTED = {
    "trainer.critic.model.lora": "the critic trains all its weights",
    "generator.max_input_length": "trainer.algorithm.max_seq_len sets the context length",
}


_CORRECTION = "algorithm.off_policy_correction"


def canonical(key: str) -> str:
    """Return our spelling of a key."""
    for spelling, ours in _SPELLINGS.items():
        if is_under(key, (spelling,)):
            return canonical(ours + key.removeprefix(spelling))
    return key


def without_fixed_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop, with one notice, the keys that select what we always do. Refuse those that select anything else."""
    problems = []
    for key, value in settings.items():
        if key in _ALWAYS:
            allowed, reason = _ALWAYS[key]
            if value not in allowed:
                problems.append(f"{key}: {value} cannot be honoured: {reason}. Remove the key.")
        elif reasons := [reason for section, reason in _UNSUPPORTED.items() if is_under(key, (section,))]:
            problems.append(f"{key}: cannot be honoured: {reasons[0]}. Remove the key.")
    if problems:
        raise UserError("\n".join(problems))
    if fixed := [key for key in settings if key in _ALWAYS]:
        logger.warning("These keys select what skyrl-agent always does, and can be left out: %s", ", ".join(fixed))
    return {key: value for key, value in settings.items() if key not in _ALWAYS}


def idle_overrides(overrides: Mapping[str, Any], trainer: TrainerConfig) -> Iterator[str]:
    """Yield a warning for each override that does nothing. None is refused, as scripts often tune what is off."""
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
