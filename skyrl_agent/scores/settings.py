"""The settings that can move a score."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyrl_agent.schema import flattened, is_under
from skyrl_agent.scores.score import Settings

__all__ = ["REASONING", "differences", "flattened", "is_under", "score_settings"]

REASONING = "generator.gateway.keep_reasoning"
_TEMPLATE = "generator.gateway.chat_template"
_RECORDED = (
    *("generator.eval_sampling_params", "generator.eval_n_samples_per_prompt", "generator.endpoint.extra_body"),
    *("generator.max_turns", "generator.max_calls", "trainer.algorithm.max_seq_len", "trainer.max_prompt_length"),
    *(REASONING, _TEMPLATE, "generator.gateway.chat_template_kwargs", "environment", "harbor_trial_config"),
)
_OF_THE_MACHINE = ("harbor_trial_config.trials_dir", "harbor_trial_config.environment.kwargs.cache_dir")


def score_settings(config: Mapping[str, Any]) -> Settings:
    """`config` is as `config.yaml` has it, with its secrets left out."""
    values = dict(flattened(config))
    settings = {key: value for key, value in values.items() if is_under(key, _RECORDED) and key not in _OF_THE_MACHINE}
    if values.get("generator.endpoint.base_url") and settings[REASONING]:
        settings[REASONING] = "sent back; the endpoint's template decides"
    if settings.get(_TEMPLATE):
        with suppress(OSError):
            settings[_TEMPLATE] = "sha256:" + hashlib.sha256(Path(settings[_TEMPLATE]).read_bytes()).hexdigest()[:16]
    return settings


def differences(first: Settings, second: Settings) -> dict[str, tuple[Any, Any]]:
    """A key that one of them lacks counts as unset."""
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}
