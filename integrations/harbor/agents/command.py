"""Any command of the image as the harness."""

import shlex
from typing import Any, override

from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext

_LOG = "/logs/agent/command.txt"


class Command(BaseInstalledAgent):
    def __init__(self, *args: Any, command: str, install: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._command, self._install = command, install

    @staticmethod
    @override
    def name() -> str:
        return "command"

    @override
    async def install(self, environment: BaseEnvironment) -> None:
        if self._install:
            await self.exec_as_agent(environment, self._install)

    @override
    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        # Not through a pipe, which a server that it leaves running would hold open.
        script = f"bash -c {shlex.quote(self._command)} &> {_LOG} || {{ code=$?; tail -c 500 {_LOG}; exit $code; }}"
        result = await environment.exec(script, env={"INSTRUCTION": instruction})
        if result.return_code:
            raise RuntimeError(f"the command exited with {result.return_code}: {(result.stdout or '').strip()}")
