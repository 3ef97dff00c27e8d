"""Train coding agents with reinforcement learning. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyrl_agent.api.reading import Run, StoredEpisode, compare, read_run
    from skyrl_agent.api.running import evaluate, sft, train
    from skyrl_agent.config import Config, load_config
    from skyrl_agent.conversations.export import export_trajectories
    from skyrl_agent.episode import Episode, Limit, Outcome, Task, Verdict
    from skyrl_agent.errors import RunError, UserError
    from skyrl_agent.gateway.endpoint import Endpoint
    from skyrl_agent.launch import Result
    from skyrl_agent.rollout.environment import Environment

__all__ = [
    "Config",
    "Endpoint",
    "Environment",
    "Episode",
    "Limit",
    "Outcome",
    "Result",
    "Run",
    "RunError",
    "StoredEpisode",
    "Task",
    "UserError",
    "Verdict",
    "compare",
    "evaluate",
    "export_trajectories",
    "load_config",
    "read_run",
    "sft",
    "train",
]

# Each is imported when it is first used, since every command and worker imports this package.
_HOMES = {
    "api.reading": ("Run", "StoredEpisode", "compare", "read_run"),
    "api.running": ("evaluate", "sft", "train"),
    "config": ("Config", "load_config"),
    "conversations.export": ("export_trajectories",),
    "episode": ("Episode", "Limit", "Outcome", "Task", "Verdict"),
    "errors": ("RunError", "UserError"),
    "gateway.endpoint": ("Endpoint",),
    "launch": ("Result",),
    "rollout.environment": ("Environment",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
