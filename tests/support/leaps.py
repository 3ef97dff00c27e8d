"""Lets a time limit run out once the work that must come first is done, however slow the machine is."""

import asyncio
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from skyrl_agent.gateway import endpoint


@asynccontextmanager
async def leaping(seconds, once_running):
    """The clocks of the event loop and of agents leap ahead, once a sandbox of this process runs this command."""
    loop = asyncio.get_running_loop()

    async def leap():
        await until_running(once_running)
        before = loop.time
        loop.time = lambda: before() + seconds  # for good, as the loop is this test's own

    with mock.patch.object(endpoint, "time", SimpleNamespace(monotonic=lambda: loop.time())):
        waiting = asyncio.create_task(leap())
        try:
            yield
        finally:
            waiting.cancel()
            await asyncio.wait([waiting])
    if not waiting.cancelled():
        waiting.result()


async def until_running(command):
    """Until a descendant of this process has this command line, so that no other test's processes count."""
    while command not in _command_lines(Path("/proc/self")):
        await asyncio.sleep(0.02)


def _command_lines(process):
    with suppress(OSError):  # it has ended
        yield (process / "cmdline").read_text(errors="replace").replace("\0", " ").strip()
        for thread in (process / "task").iterdir():
            with suppress(OSError):
                for child in (thread / "children").read_text().split():
                    yield from _command_lines(Path("/proc", child))
