"""One command in a Modal sandbox."""

import asyncio
import uuid
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import modal
from harbor.environments.base import ExecResult
from modal.container_process import ContainerProcess
from modal.exception import ResourceExhaustedError

from skyrl_agent.integrations.harbor.sandboxes.cloud.link import Link
from skyrl_agent.integrations.harbor.sandboxes.conventions import TIMED_OUT, Output
from skyrl_agent.integrations.harbor.sandboxes.status import SandboxLostError

_MAX_ARGUMENTS = 2**16  # Modal's
# Modal cannot kill a command, so its processes are found by a variable that they inherit.
_MARK = "SKYRL_AGENT_COMMAND"
_KILL = 'for file in $(grep -ls "$0" /proc/[0-9]*/environ); do file=${file%/*}; kill -9 "${file##*/}"; done'


async def run_command(
    link: Link,
    sandbox: modal.Sandbox,
    argv: Sequence[str],
    cwd: str | None,
    env: Mapping[str, str],
    timeout: int | None,
) -> ExecResult:
    """The last of `argv` is a script for the shell that the others name."""
    if sum(map(len, argv)) > _MAX_ARGUMENTS:
        script = f"/tmp/.command-{uuid.uuid4().hex}"
        await link.call(lambda: sandbox.filesystem.write_text.aio(argv[-1], script))
        return await run_command(link, sandbox, [*argv[:-1], f'eval "$(cat {script}; rm {script})"'], cwd, env, timeout)

    async def only_once[T](step: Callable[[], Awaitable[T]], *, starts: bool = False) -> T:
        """Modal cannot say what became of a command whose stream broke, and a command must not run twice."""
        was_tried = False

        async def attempt() -> T:
            nonlocal was_tried
            if was_tried:
                # If the same shell now starts in the same folder, the agent has wrecked neither.
                await (await sandbox.exec.aio(*argv[:-1], ":", workdir=cwd)).wait.aio()
                raise link.lose("Modal dropped a command's result")
            try:
                return await step()
            except Exception as error:
                was_tried = not (starts and isinstance(error, ResourceExhaustedError))
                raise

        return await link.call(attempt)

    async def result() -> ExecResult:
        stdout, stderr = await asyncio.gather(_read(process.stdout), _read(process.stderr))
        code = await process.wait.aio()
        return ExecResult(stdout=stdout, stderr=stderr, return_code=TIMED_OUT if code == -1 and timeout else code)

    async def kill() -> None:
        await (await sandbox.exec.aio("sh", "-c", _KILL, mark)).wait.aio()

    mark = uuid.uuid4().hex
    # As bytes, since the SDK raises on output that is not UTF-8.
    start = partial(sandbox.exec.aio, *argv, workdir=cwd, env={**env, _MARK: mark}, timeout=timeout, text=False)
    try:
        process: ContainerProcess[Any] = await only_once(start, starts=True)
        finished = await only_once(result)
    except asyncio.CancelledError:
        await link.try_briefly(kill)
        raise
    if timeout and finished.return_code == TIMED_OUT:
        await link.try_briefly(kill)
    if not 0 <= finished.return_code < 128:  # a signal, which is also how the end of the sandbox shows
        link.has_doubts = True
        await link.check()
        if link.loss:
            raise SandboxLostError(link.loss)
    return finished


async def _read(stream: AsyncIterable[bytes]) -> str:
    kept = Output()
    async for chunk in stream:
        kept.add(chunk)
    return kept.whole().decode(errors="replace")
