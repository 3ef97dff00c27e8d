"""Checks a sandbox provider: its programs, SDK, credentials and quotas before a run, and its health after a fault."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path
from typing import Protocol, runtime_checkable

from harbor.environments.base import BaseEnvironment
from harbor.environments.factory import EnvironmentFactory
from harbor.models.task.config import EnvironmentConfig
from harbor.models.task.task import Task

from skyrl_agent.errors import RunError, UserError
from skyrl_agent.inputs.schema import validate
from skyrl_agent.integrations.harbor.settings import KEY, HarborSettings
from skyrl_agent.sandboxes.docker.engine import require_command
from skyrl_agent.sandboxes.inventory import PROVIDERS, open_inventory, reaped, require_sdk
from skyrl_agent.sandboxes.lease import Owner
from skyrl_agent.sandboxes.local.machine import check_machine
from skyrl_agent.sandboxes.options import DockerOptions
from skyrl_agent.sandboxes.protocol import OPTIONS_KEY, ReportsLoss

_PROBE_SECONDS = 60


async def check_provider(settings: HarborSettings) -> int | None:
    """Raise UserError if the provider cannot be used. Returns its quota of images, if it has one."""
    if settings.local:
        check_machine(settings.local.resolved_cache_dir())
        return None
    sandbox, kind = settings.trial.environment, settings.sandbox_type
    if kind == "docker":
        validate(DockerOptions, sandbox.kwargs, f"{OPTIONS_KEY}.")
    try:
        if kind in PROVIDERS:
            require_sdk(kind)  # Harbor would say so only in the first trial
        if kind == "docker":
            require_command()
        else:
            EnvironmentFactory.run_preflight(sandbox.type, sandbox.import_path)
    except (SystemExit, Exception) as error:  # Harbor's providers exit with their advice
        raise UserError(f"{KEY}environment: {error}") from None
    if kind not in PROVIDERS:
        return None
    try:
        async with aclosing(open_inventory(kind, sandbox.kwargs)) as inventory:
            await inventory.sandboxes(run="preflight")  # Harbor sees only that there are credentials
            return inventory.image_quota
    except (UserError, RunError) as error:
        raise UserError(f"{KEY}environment: {error}") from None


@asynccontextmanager
async def orphans_reaped(settings: HarborSettings, run_dir: Path) -> AsyncIterator[None]:
    """Announce the run as its sandboxes' owner, and remove its orphans on the way in and out."""
    owner, kind = Owner.of(run_dir), settings.sandbox_type
    async with AsyncExitStack() as stack:
        stack.enter_context(owner.announced(run_dir))
        if kind in PROVIDERS:
            inventory = open_inventory(kind, settings.trial.environment.kwargs)
            await stack.enter_async_context(aclosing(inventory))
            await stack.enter_async_context(reaped(inventory, owner))
        yield


@runtime_checkable
class Admits(Protocol):
    """A sandbox on a machine that has room for only so many."""

    def admission(self, task: Task) -> AbstractAsyncContextManager[None]:
        """Waits for room for a whole trial of `task`, and holds it during the block."""


def compose_variables(config: EnvironmentConfig) -> set[str]:
    """The names of the variables that Harbor sets for a task's Compose file."""
    harbors: dict[str, object] = {
        "CONTEXT_DIR": True,
        "MAIN_IMAGE_NAME": True,
        "PREBUILT_IMAGE_NAME": config.docker_image,
    }
    harbors |= {"CPUS": config.cpus, "MEMORY": config.memory_mb}
    return {*config.env, *(name for name, value in harbors.items() if value)}


async def loss_by_probe(sandbox: BaseEnvironment) -> str | None:
    """The reason if a sandbox that cannot report its own loss is gone, as far as two empty commands show.

    A wrecked sandbox answers with an exit code, and a slow one times out. Only for a dead one does a provider raise.
    """
    if isinstance(sandbox, ReportsLoss):
        return None
    for pause in (0, 1):
        await asyncio.sleep(pause)
        try:
            await asyncio.wait_for(sandbox.exec(":", cwd="/"), _PROBE_SECONDS)
        except TimeoutError:
            return None
        except Exception as error:
            reason = f"it no longer answers ({type(error).__name__}: {error})"
        else:
            return None
    return reason
