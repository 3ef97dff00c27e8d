"""The keys under `trainer.algorithm.dynamic_sampling`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from skyrl_agent.schema import Section


class DynamicSamplingConfig(Section):
    type: Annotated[Literal["filter"] | None, BeforeValidator(lambda value: None if value == "none" else value)] = None
    """`filter` trains only on groups whose rewards differ, and plays [other tasks](sampling.md) to fill the batch."""
    max_sample_batches: int = 30
    """A step plays at most this many batches' worth of groups, then trains on what it has. 0 or less: no limit."""
