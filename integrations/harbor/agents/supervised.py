"""Makes any of Harbor's agents play an episode by our rules, with nothing of the host's own credentials."""

import os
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
from skyrl_agent.integrations.harbor.agents.installation import InstalledIfMissing
from skyrl_agent.integrations.harbor.agents.supervision import GatewayUnreachableError, Supervisor
from skyrl_agent.integrations.harbor.sandboxes.listening import Listens
from skyrl_agent.redaction import REDACTED, secrets_in

_PATIENCE = 60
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

    @override
    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        supervisor, endpoint = self.supervisor, self.supervisor.endpoint
        seconds = getattr(self, "most_seconds", inf)
        will_play = not endpoint.closed.is_set()
        await supervisor.run(self._play(instruction, environment, context), environment, seconds)
        if supervisor.steps_run >= len(supervisor.time_limits):
            endpoint.closed.set()  # a public address would go on answering what the agent left running
        # However it ended: cut off from its model, an agent may crash, give up quietly or retry until its time is up.
        if will_play and self.public_url in _answering and not await self._try_public_url():
            supervisor.failure = "generator.gateway.public_url has stopped answering"
            raise GatewayUnreachableError(supervisor.failure)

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
        except Exception:
            await _has_replied(endpoint, turns)  # raises if the gateway is what broke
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


@cache
def supervised(agent: type[BaseAgent], has_route: bool, public_url: str | None) -> type[Supervised]:
    """Harbor makes an agent from an import path, so the class gets a name in this module."""
    name = f"Supervised{agent.__name__}{supervised.cache_info().currsize}"
    values = {"has_route": has_route, "public_url": None if has_route else public_url, "__module__": __name__}
    installation = (InstalledIfMissing,) if issubclass(agent, BaseInstalledAgent) else ()
    globals()[name] = made = type(name, (Supervised, *installation, agent), values)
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
