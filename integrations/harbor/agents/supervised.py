"""Makes any of Harbor's agents play an episode by our rules, with nothing of the host's own credentials."""

import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import cache
from math import inf
from typing import Any, ClassVar, override

import aiohttp
from harbor.agents.agent_auth_resolution import ResolvedModelConnection
from harbor.agents.base import BaseAgent
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.models.agent.context import AgentContext

from skyrl_agent.gateway.endpoint import Endpoint
from skyrl_agent.integrations.harbor.agents import route
from skyrl_agent.integrations.harbor.agents.connection import public_address, variables
from skyrl_agent.integrations.harbor.agents.supervision import GatewayUnreachableError, Supervisor
from skyrl_agent.integrations.harbor.sandboxes.listening import Listens
from skyrl_agent.redaction import REDACTED, secrets_in

# Their installation also writes what a run needs, such as the script that starts them.
_ALWAYS_INSTALLED = {"deerflow", "fx", "fx-dev", "goose", "langgraph", "openhands-sdk", "strands"}
_PATIENCE = 60
_SHOWN_OUTPUT = 600
_SHORTEST_KEY = 16  # a password such as "postgres" may be a word of the task
_answering: set[str] = set()
"""The public URLs that this process has reached the gateway by."""
_tried: set[str] = set()


class Supervised(BaseAgent):
    """Comes before the agent's own class, in the class that `supervised` makes."""

    has_route: ClassVar[bool]
    public_url: ClassVar[str | None]
    supervisor: Supervisor

    @classmethod
    def address_inside(cls, endpoint: Endpoint) -> str | None:
        return route.ADDRESS if cls.has_route else cls.public_url and public_address(cls.public_url, endpoint)

    @classmethod
    @override
    def resolve_model_connection_for_execution(
        cls, model_name: str | None, resolve_env: Callable[..., tuple[str, str] | None], **options: Any
    ) -> ResolvedModelConnection:
        given = options.get("explicit_env") or {}

        def only_given(*names: str) -> tuple[str, str] | None:
            return next(((name, given[name]) for name in names if name in given), None)

        return super().resolve_model_connection_for_execution(model_name, only_given, **options)

    @override
    def _env_sources(self) -> tuple[Mapping[str, str], ...]:
        return tuple(source for source in super()._env_sources() if source is not os.environ)

    @override
    async def setup(self, environment: BaseEnvironment) -> None:
        with self._confined(environment):
            await super().setup(environment)  # type: ignore[safe-super]
        if self.supervisor.endpoint.closed.is_set():  # a probe, which will not run the agent
            async with self._routed(environment):
                pass

    async def install(self, environment: BaseEnvironment) -> None:
        if await self._is_in_the_image(environment):
            return
        try:
            await super().install(environment)  # type: ignore[misc]
        except RuntimeError as error:
            cause = " ".join(str(error).rpartition("\nstdout: ")[2].split())[-_SHOWN_OUTPUT:]
            raise RuntimeError(
                f"{self.name()} could not be installed: {cause}\nPut it in the task's image, or give the sandbox a "
                "network (for the local one, harbor_trial_config.environment.kwargs.episode_network=true)."
            ) from error

    @override
    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        supervisor, endpoint = self.supervisor, self.supervisor.endpoint
        seconds = getattr(self, "most_seconds", inf)
        await supervisor.run(self._play(instruction, environment, context), environment, seconds)
        if supervisor.steps_run >= len(supervisor.time_limits):
            endpoint.closed.set()  # a public address would go on answering what the agent left running

    @override
    def populate_context_post_run(self, context: AgentContext) -> None:
        with suppress(Exception):  # it parses files that the model can write, and the tests must still run
            super().populate_context_post_run(context)

    async def _play(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        endpoint = self.supervisor.endpoint
        # Most of these agents have no limit of their own, so the gateway holds it.
        turns = endpoint.max_turns * max(1, len(self.supervisor.time_limits))
        await _has_replied(endpoint, turns)
        if self.public_url and self.public_url not in _tried:
            _tried.add(self.public_url)
            await self._try_public_url()
        try:
            async with self._routed(environment):
                with self._confined(environment):
                    await super().run(instruction, environment, context)  # type: ignore[safe-super]
        except Exception as error:
            await _has_replied(endpoint, turns)
            if self.public_url in _answering and not await self._try_public_url():
                raise GatewayUnreachableError("generator.gateway.public_url has stopped answering") from error
            raise
        if not await _has_replied(endpoint, turns):
            raise RuntimeError(f"{self.name()} ended without calling the model")

    async def _try_public_url(self) -> bool:
        """Not every machine can reach its own public address, so only a change says anything."""
        assert self.public_url
        endpoint = self.supervisor.endpoint
        with suppress(GatewayUnreachableError), endpoint.clock.stopped():
            await _ask("GET", f"{public_address(self.public_url, endpoint)}/models", seconds=10)
            _answering.add(self.public_url)
            return True
        return False

    @asynccontextmanager
    async def _routed(self, environment: BaseEnvironment) -> AsyncIterator[None]:
        endpoint = self.supervisor.endpoint
        async with AsyncExitStack() as stack:
            if self.has_route:
                assert isinstance(environment, Listens)
                with endpoint.clock.stopped():
                    listener = await environment.listen(route.PORT)
                await stack.enter_async_context(route.routed(listener, endpoint.base_url))
            yield

    @contextmanager
    def _confined(self, environment: BaseEnvironment) -> Iterator[None]:
        """Its commands get the episode's address. An adapter that reads `os.environ` itself gets no key across."""
        endpoint = self.supervisor.endpoint
        unasked = set(secrets_in(os.environ)) - set(self._extra_env.values())
        secrets = sorted((each for each in unasked if len(each) >= _SHORTEST_KEY), key=len, reverse=True)
        execute = environment.exec

        def clean(text: str) -> str:
            for secret in secrets:
                text = text.replace(secret, REDACTED)
            return text

        async def cleaned(
            command: str, cwd: str | None = None, env: dict[str, str] | None = None, *args: Any, **kwargs: Any
        ) -> ExecResult:
            env = env and {name: clean(value) for name, value in env.items()}
            return await execute(clean(command), cwd, env, *args, **kwargs)

        address = self.address_inside(endpoint)
        vars(environment)["exec"] = cleaned
        try:
            with environment.scoped_exec_env(variables(address, endpoint.model) if address else {}):
                yield
        finally:
            del vars(environment)["exec"]

    async def _is_in_the_image(self, environment: BaseEnvironment) -> bool:
        assert isinstance(self, BaseInstalledAgent)
        if self.name() in _ALWAYS_INSTALLED or not (command := self.get_version_command()):
            return False
        result = await environment.exec(f"set -o pipefail; {command}", timeout_sec=_PATIENCE)
        if result.return_code:
            return False
        wanted = self.version()
        return wanted in (None, "latest") or wanted in re.findall(r"\d[\w.+-]*", result.stdout or "")


@cache
def supervised(agent: type[BaseAgent], has_route: bool, public_url: str | None) -> type[Supervised]:
    """Harbor makes an agent from an import path, so the class gets a name in this module."""
    name = f"Supervised{agent.__name__}{supervised.cache_info().currsize}"
    values = {"has_route": has_route, "public_url": None if has_route else public_url, "__module__": __name__}
    globals()[name] = made = type(name, (Supervised, agent), values)
    return made


async def _has_replied(endpoint: Endpoint, turns: int) -> bool:
    with endpoint.clock.stopped():
        return bool((await _ask("PUT", f"{endpoint.base_url}/turns/{turns}", _PATIENCE))["has_replied"])


async def _ask(method: str, url: str, seconds: float) -> Any:
    try:
        async with aiohttp.request(method, url, timeout=aiohttp.ClientTimeout(seconds)) as answer:
            answer.raise_for_status()
            return await answer.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise GatewayUnreachableError(type(error).__name__) from None  # its text would hold the address
