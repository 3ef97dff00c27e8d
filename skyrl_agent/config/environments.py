"""Builds the environment that a config names."""

from pathlib import Path
from typing import Any

from skyrl_agent.config.sections import Config
from skyrl_agent.config.skyrl_gym import TEXT_ENVIRONMENTS
from skyrl_agent.errors import UserError
from skyrl_agent.importing import imported
from skyrl_agent.rollout.environment import Environment

_SHIPPED = {
    "harbor": "skyrl_agent.integrations.harbor.environment:HarborEnvironment",
    "openenv": "skyrl_agent.integrations.openenv.environment:OpenEnvEnvironment",
    "verifiers": "skyrl_agent.integrations.verifiers.environment:VerifiersEnvironment",
}
_TEXT = "skyrl_agent.gym.environment:TextEnvironment"


def create_environment(config: Config, run_dir: Path) -> Environment:
    """Calls the class with `(config, run_dir)`, which checks its part of the config and touches nothing."""
    name = config.environment.env_class
    factory = load_class(_TEXT if name in TEXT_ENVIRONMENTS else _SHIPPED.get(name, name))
    if is_text_environment(factory):
        factory = load_class(_TEXT)
    elif isinstance(factory, type) and hasattr(factory, "step") != hasattr(factory, "reset") and not _plays(factory):
        lacking = "reset(self, row)" if hasattr(factory, "step") else "step(self, reply)"
        raise UserError(f"environment.env_class: {name} has no method {lacking}. Add it.")
    environment: Environment = factory(config, run_dir)
    return environment


def is_text_environment(factory: Any) -> bool:
    return isinstance(factory, type) and hasattr(factory, "reset") and hasattr(factory, "step") and not _plays(factory)


def load_class(path: str, key: str = "environment.env_class") -> Any:
    """Its module may also be in the working directory."""
    try:
        return imported(path)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        cause = f": {error}" if path.rpartition(":" if ":" in path else ".")[0] else ""
        names = ", ".join([*_SHIPPED, *dict.fromkeys(TEXT_ENVIRONMENTS.values())])
        raise UserError(f"{key}: cannot load {path}{cause}. Use {names}, or package.module:Class.") from None


def _plays(factory: type) -> bool:
    return hasattr(factory, "play")
