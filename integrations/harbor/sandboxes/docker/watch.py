"""Tells a sandbox that was lost from one that its agent wrecked."""

import asyncio
from contextlib import suppress
from typing import Any

from docker import APIClient
from docker.errors import APIError, DockerException

from skyrl_agent.integrations.harbor.sandboxes.docker.belongings import SANDBOX_LABEL, Belongings
from skyrl_agent.integrations.harbor.sandboxes.docker.engine import EngineUnreachableError, begin, call

_EVENT_DELAY = 10


class Watch:
    """An exit code proves nothing, since root inside can make the first process end in any way. The evidence is the
    engine's record of a request to kill it, the engine's own death, or the clock."""

    def __init__(self) -> None:
        self.loss: str | None = None
        self.lost = asyncio.Event()
        self.containers: set[str] = set()
        """Those whose death matters. Take one out before removing it."""
        self._killed: set[str] = set()
        self._dead: set[str] = set()
        self._events: Any = None

    async def open(self, belongings: Belongings) -> None:
        self.loss = None  # Harbor starts a sandbox again if its start timed out
        self.lost.clear()
        loop = asyncio.get_running_loop()
        filters = {"label": f"{SANDBOX_LABEL}={belongings.id}", "type": "container", "event": ["kill", "die"]}

        def subscribe(api: APIClient) -> None:
            self._events = api.events(filters=filters, decode=True)

        await call(subscribe)
        events = self._events

        def listen(_: APIClient) -> None:
            for event in events:
                loop.call_soon_threadsafe(self._note, event["Action"], event["Actor"]["ID"], belongings)

        def ended(listening: asyncio.Future[None]) -> None:
            listening.exception()
            if self._events is events:
                self._lose("the Docker engine went away")

        begin(listen).add_done_callback(ended)

    def close(self) -> None:
        events, self._events = self._events, None
        self.containers.clear()
        if events is not None:
            with suppress(OSError, AttributeError, DockerException):  # as the SDK does when the stream has ended
                events.close()

    async def catch_up(self, container: str) -> None:
        """After something failed in `container`: if it has died, wait to hear how."""
        try:
            if (await call(lambda api: api.inspect_container(container)))["State"]["Running"]:
                await self._wait_for_death(container, 0.2)  # it may be on its way
                if container not in self._killed:
                    return
        except (APIError, EngineUnreachableError):
            pass
        await self._wait_for_death(container, _EVENT_DELAY)

    async def _wait_for_death(self, container: str, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.loss and container in self.containers - self._dead:
                    await asyncio.sleep(0.02)

    def _note(self, action: str, container: str, belongings: Belongings) -> None:
        (self._killed if action == "kill" else self._dead).add(container)
        if container in self.containers and container in self._dead:
            if container in self._killed:
                self._lose("its container was killed from outside")
            elif belongings.seconds_left() == 0:
                self._lose("it expired")

    def _lose(self, reason: str) -> None:
        self.loss = self.loss or reason
        self.lost.set()
