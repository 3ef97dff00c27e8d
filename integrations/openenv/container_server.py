"""A container for each episode. Its standard streams are the connection, so it needs no network, and ends with us."""

import asyncio
import json
import os
import socket
import subprocess
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from skyrl_agent.config.environment_keys import OpenEnvConfig
from skyrl_agent.errors import RunError, UserError
from skyrl_agent.integrations.openenv import container_relay
from skyrl_agent.integrations.openenv.addresses import KEY
from skyrl_agent.integrations.openenv.client import ServerConnection, ServerExit, client_over
from skyrl_agent.sandboxes.docker.containers import SANDBOX_LABEL, DockerInventory, remove_container
from skyrl_agent.sandboxes.docker.engine import call, require_command
from skyrl_agent.sandboxes.docker.images import pulled
from skyrl_agent.sandboxes.inventory import reaped
from skyrl_agent.sandboxes.lease import Owner
from skyrl_agent.system.threads import outlast_cancellation

_PYTHON = 'exec "$(command -v python3 || command -v python || echo python3)" -I -c "$@"'
_MAX_PROCESSES = 1024
_ENDING_SECONDS = 10
_REMOVAL_SECONDS = 60
_SHOWN_BYTES = 2000


@asynccontextmanager
async def swept_containers(run_dir: Path) -> AsyncIterator[None]:
    owner = Owner.of(run_dir)
    with owner.announced(run_dir):
        async with reaped(DockerInventory({}), owner):
            yield


class ContainerServer:
    """Runs an image's server in a container for each episode."""

    def __init__(self, image: str, config: OpenEnvConfig, run_dir: Path) -> None:
        self._image = image
        self._config = config
        self._run_dir = run_dir
        self._command: list[str] = []

    async def check(self) -> None:
        require_command()
        try:
            settings = (await pulled(self._image))["Config"]
        except (RunError, RuntimeError) as error:
            raise UserError(f"{KEY}: the image {self._image} cannot be had: {error}") from None
        self._command = [*(settings.get("Entrypoint") or ()), *(settings.get("Cmd") or ())]
        if not self._command:
            raise UserError(f"{KEY}: the image {self._image} has no command. Give it a CMD that starts its server.")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[ServerConnection]:
        if not self._command:
            await self.check()
        name = f"skyrl-{uuid.uuid4().hex[:12]}"
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = await asyncio.create_subprocess_exec(
                *self._run(name),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=os.environ | self._config.variables,
                start_new_session=True,
            )
            theirs.close()
            ended = asyncio.create_task(_exit_and_output(process))
            try:
                async with client_over(ours.dup()) as http:
                    yield ServerConnection(http, "http://localhost", partial(_ending, ended))
            finally:
                with suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)
                await outlast_cancellation(asyncio.create_task(_remove(name, process, ended)))

    def close(self) -> None:
        """Do nothing, since each container has ended with its connection."""

    def _run(self, name: str) -> list[str]:
        config, owner = self._config, Owner.of_driver(self._run_dir) or Owner.of(self._run_dir)
        return [
            *("docker", "run", "--rm", "--interactive", "--pull=never", f"--name={name}"),
            *("--no-healthcheck", "--log-driver=none", "--security-opt=no-new-privileges"),
            *(f"--memory={config.memory_mb}m", f"--memory-swap={config.memory_mb}m", f"--pids-limit={_MAX_PROCESSES}"),
            *(() if config.network else ("--network=none",)),
            *(f"--label={key}={value}" for key, value in (owner.labels() | {SANDBOX_LABEL: name}).items()),
            *(f"--env={variable}" for variable in config.variables),  # values would show in the process list
            *("--entrypoint=sh", self._image, "-c", _PYTHON, "sh", Path(container_relay.__file__).read_text()),
            *(str(config.port), json.dumps(self._command)),
        ]


async def _exit_and_output(process: asyncio.subprocess.Process) -> tuple[int, str]:
    assert process.stderr
    tail = b""
    while data := await process.stderr.read(1 << 16):
        tail = (tail + data)[-_SHOWN_BYTES:]
    return await process.wait(), tail.decode(errors="replace").strip()


async def _ending(ended: asyncio.Task[tuple[int, str]]) -> ServerExit:
    await asyncio.wait([ended], timeout=_ENDING_SECONDS)
    if not ended.done():
        return ServerExit("its container is still running", is_outage=False)
    code, output = ended.result()
    if code == container_relay.SERVER_ENDED:
        return ServerExit(f"it ended in its container\n{output}", is_outage=False)
    return ServerExit(f"`docker run` exited with {code}\n{output}", is_outage=True)


async def _remove(name: str, process: asyncio.subprocess.Process, ended: asyncio.Task[tuple[int, str]]) -> None:
    """Wait for the container to remove itself, and else remove it. One that is still being made cannot be found."""
    await asyncio.wait([ended], timeout=_REMOVAL_SECONDS)
    if not ended.done():
        process.kill()
    if (await ended)[0] not in (0, container_relay.SERVER_ENDED):
        with suppress(RunError, OSError):  # the run's end sweeps again
            await call(lambda api: remove_container(api, name))
