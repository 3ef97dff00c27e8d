"""Builds or pulls each image once, however many episodes and processes ask for it."""

import asyncio
import hashlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from docker import APIClient
from docker.errors import NotFound
from filelock import FileLock, Timeout

from skyrl_agent.sandboxes.build_context import content_key
from skyrl_agent.sandboxes.docker.containers import REPOSITORY, Json
from skyrl_agent.sandboxes.docker.engine import call, run_command
from skyrl_agent.system.installation import cache_folder
from skyrl_agent.system.threads import in_thread

_making: dict[str, asyncio.Task[Json]] = {}
_waiting = Counter[str]()


async def built(folder: Path) -> Json:
    """The image of a folder with a Dockerfile, as the engine describes it."""
    name = f"{REPOSITORY}:{await in_thread(content_key, folder)}"
    return await once(name, lambda: run_command("build", "--force-rm", "--tag", name, str(folder.resolve())))


async def pulled(name: str, platform: str | None = None) -> Json:
    return await once(name, lambda: run_command("pull", *([f"--platform={platform}"] if platform else []), "--", name))


async def once(name: str, make: Callable[[], Awaitable[object]]) -> Json:
    """Make an image unless it exists. Callers share one attempt, which ends when the last of them is cancelled."""
    if name not in _making:
        _making[name] = asyncio.create_task(_make_unless_there(name, make))
    making = _making[name]
    _waiting[name] += 1
    try:
        return await asyncio.shield(making)
    finally:
        _waiting[name] -= 1
        if not _waiting[name]:
            del _making[name], _waiting[name]
            making.cancel()
            await asyncio.gather(making, return_exceptions=True)


async def _make_unless_there(name: str, make: Callable[[], Awaitable[object]]) -> Json:
    def inspect(api: APIClient) -> Json | None:
        try:
            return dict(api.inspect_image(name))
        except NotFound:
            return None

    if image := await call(inspect):
        return image
    key = hashlib.sha256(f"{os.environ.get('DOCKER_HOST')} {name}".encode()).hexdigest()[:24]
    lock = FileLock(cache_folder() / "docker-builds" / f"{key}.lock")
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            await asyncio.sleep(0.2)
    try:
        if not await call(inspect):
            await make()
    finally:
        lock.release()
    return await call(lambda api: dict(api.inspect_image(name)))
