"""Harbor's own adapter for the `mini-swe-agent` command, with the options of the form that runs on the host."""

from math import inf
from typing import Any, override

import minisweagent
from harbor.agents.installed.mini_swe_agent import MiniSweAgent
from harbor.environments.base import BaseEnvironment

from skyrl_agent.integrations.harbor.agents.mini_swe import check_templates, merged_config
from skyrl_agent.integrations.harbor.agents.options import MiniSweOptions
from skyrl_agent.integrations.harbor.agents.supervision import LITELLM_ARGUMENTS


class MiniSweInside(MiniSweAgent):
    def __init__(self, settings: dict[str, Any], **kwargs: Any) -> None:
        self._settings = MiniSweOptions.model_validate(settings)
        config = merged_config(self._settings)
        self.most_seconds = config["agent"].get("wall_time_limit_seconds") or inf
        model = {
            "model_class": "litellm_textbased" if self._settings.mode == "text" else "litellm",
            "model_kwargs": config["model"].get("model_kwargs", {})
            | LITELLM_ARGUMENTS
            | {"api_base": kwargs["extra_env"]["OPENAI_BASE_URL"]},
        }
        # At a limit of its own it would ask its user for a higher one.
        limits = {"step_limit": 0, "wall_time_limit_seconds": 0}
        config = config | {"agent": config["agent"] | limits, "model": config["model"] | model}
        if self._settings.mode == "text":  # given these, Harbor would choose the class that calls tools
            kwargs |= {"base_url": None, "model_api_format": None}
        super().__init__(config=config, **kwargs)

    @override
    def get_version_command(self) -> str:
        """Harbor's sees only what uv has installed. Asking the command itself would take seconds."""
        return 'PATH="$HOME/.local/bin:$PATH" command -v mini-swe-agent > /dev/null'

    @override
    async def setup(self, environment: BaseEnvironment) -> None:
        check_templates(self._settings)
        await super().setup(environment)

    @override
    async def install(self, environment: BaseEnvironment) -> None:
        self._version = minisweagent.__version__  # the one that the templates come from
        await super().install(environment)
