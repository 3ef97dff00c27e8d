"""The keys under `generator`."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from skyrl_agent.gateway.config import EndpointConfig, GatewayConfig
from skyrl_agent.inference.config import EngineConfig, SamplingConfig
from skyrl_agent.inputs.schema import Section

_MAX_BACKOFF_SECONDS = 60


class RateLimitConfig(Section):
    enabled: bool = True
    """False lifts both limits. Episodes still wait for a sandbox provider that is busy."""
    trajectories_per_second: PositiveFloat | None = None
    """The most episodes started each second, retries included. 0.5 is one every two seconds."""
    max_concurrency: PositiveInt | None = None
    """The most episodes in flight. By default, [what fits](async.md#how-many-episodes-run-at-once) the machine or
    the provider."""
    max_busy_seconds: PositiveFloat = 3600
    """The run stops when the sandbox provider has refused every episode for this long, with none running."""


class RetryConfig(Section):
    max_attempts: PositiveInt = 3
    """How often an episode is played before it counts as failed."""
    backoff_seconds: NonNegativeFloat = 1.0
    """The wait before the second attempt. It doubles each time, up to a minute, with jitter."""
    max_failed_fraction: float = Field(default=0.5, ge=0, le=1)
    """The run stops when more than this share of recent episodes failed. 1 never stops it."""
    set_aside_after: NonNegativeInt = 8
    """A task is no longer played once this many of its episodes have failed in a row. 0 never sets one aside."""

    def backoff(self, attempts: int) -> float:
        """Return the seconds to wait after this many failed attempts."""
        return min(self.backoff_seconds * 2.0 ** min(attempts - 1, 64), _MAX_BACKOFF_SECONDS)


class GeneratorConfig(Section):
    n_samples_per_prompt: PositiveInt = 5
    """Episodes of each task in a training step: the size of a group."""
    eval_n_samples_per_prompt: PositiveInt = 1
    """Episodes of each task in an evaluation."""
    max_turns: PositiveInt = 32
    """The harness's turn limit."""
    max_calls: PositiveInt | None = None
    """The most model calls in an episode, with summaries and repeated requests. By default 4 times `max_turns`."""
    num_rollout_workers: NonNegativeInt = 0
    """Processes, on Ray, that run the harnesses and sandboxes. 0 runs them in the main process."""
    start_sandboxes_ahead: bool | None = None
    """Start the next episodes while the trainer works. Their first calls wait for its weights, and their sandboxes
    are paid for meanwhile. By default on for Harbor tasks."""
    apply_overlong_filtering: bool = False
    """Give no loss to an episode that ran out of context. Its reward stays in its group's baseline."""
    sampling_params: SamplingConfig = SamplingConfig()
    eval_sampling_params: SamplingConfig = SamplingConfig(temperature=0)
    rate_limit: RateLimitConfig = RateLimitConfig()
    retries: RetryConfig = RetryConfig()
    inference_engine: EngineConfig = EngineConfig()
    gateway: GatewayConfig = GatewayConfig()
    endpoint: EndpointConfig = EndpointConfig()

    @model_validator(mode="before")
    @classmethod
    def _evaluation_is_greedy_and_as_long(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(given := values.get("eval_sampling_params", {}), dict):
            return values
        training = values.get("sampling_params") or {}
        training = dict(training) if isinstance(training, dict | SamplingConfig) else {}
        inherited = {key: value for key, value in training.items() if key == "max_generate_length"}
        return values | {"eval_sampling_params": {"temperature": 0} | inherited | given}

    @model_validator(mode="after")
    def _calls_cover_turns(self) -> Self:
        if self.max_calls is not None and self.max_calls < self.max_turns:
            raise ValueError(f"max_calls ({self.max_calls}) is below max_turns ({self.max_turns}). Raise max_calls.")
        return self
