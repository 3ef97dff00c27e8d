"""Installs one of Harbor's agents only if the task's image lacks it."""

import re
from typing import override

from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.base import BaseEnvironment

# Their installation also writes what a run needs, such as the script that starts them.
_ALWAYS_INSTALLED = {"deerflow", "fx", "fx-dev", "goose", "langgraph", "openhands-sdk", "strands"}
_PATIENCE = 60
_SHOWN_OUTPUT = 600


class InstalledIfMissing(BaseInstalledAgent):
    """Comes before the agent's own class."""

    @override
    async def install(self, environment: BaseEnvironment) -> None:
        if await self._is_in_the_image(environment):
            return
        try:
            await super().install(environment)  # type: ignore[safe-super]
        except RuntimeError as error:
            cause = " ".join(str(error).rpartition("\nstdout: ")[2].split())[-_SHOWN_OUTPUT:]
            raise RuntimeError(
                f"{self.name()} could not be installed: {cause}\nPut it in the task's image, or give the sandbox a "
                "network (for the local one, harbor_trial_config.environment.kwargs.episode_network=true)."
            ) from error

    async def _is_in_the_image(self, environment: BaseEnvironment) -> bool:
        if self.name() in _ALWAYS_INSTALLED or not (command := self.get_version_command()):
            return False
        result = await environment.exec(f"set -o pipefail; {command}", timeout_sec=_PATIENCE)
        if result.return_code:
            return False
        wanted = self.version()
        return wanted in (None, "latest") or wanted in re.findall(r"\d[\w.+-]*", result.stdout or "")
