"""Sandboxes at Modal: what its errors mean, how a command runs, and the list of a run's sandboxes."""

import asyncio
import logging
import math
import os
import time
import uuid
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched, count, takewhile
from pathlib import Path
from typing import Any

import modal
from grpclib.exceptions import StreamTerminatedError
from modal import exception
from modal._utils.async_utils import synchronizer
from modal._utils.grpc_utils import RetryTimeoutError
from modal.container_process import ContainerProcess
from modal.exception import NotFoundError, ResourceExhaustedError
from modal_proto.api_pb2 import GenericResult, RPCRetryPolicy

from skyrl_agent.errors import UserError
from skyrl_agent.sandboxes.cloud import (
    TIMEOUTS,
    FaultKind,
    Provider,
    ProviderFault,
    ProviderSession,
    Termination,
    call_provider,
)
from skyrl_agent.sandboxes.commands import TIMED_OUT, CommandResult, OutputBuffer
from skyrl_agent.sandboxes.inventory import StoredImage, StoredSandbox
from skyrl_agent.sandboxes.lease import FOLDER_LABEL, MARK, RUN_LABEL, Owner
from skyrl_agent.sandboxes.protocol import SandboxLostError

# The SDK's client for commands raises the last two as they come, where the rest of it raises its own errors.
_DOWN = (
    exception.ServiceError,
    exception.InternalError,
    exception.ConnectionError,
    RetryTimeoutError,
    StreamTerminatedError,
    ConnectionError,
)
# Not among them: an exit, or a kill at the sandbox's own memory limit, both of which a command can bring about.
_LOSSES = {
    GenericResult.GENERIC_STATUS_TERMINATED: "was terminated from outside",
    GenericResult.GENERIC_STATUS_TIMEOUT: "expired",
    GenericResult.GENERIC_STATUS_IDLE_TIMEOUT: "was idle for too long",
    GenericResult.GENERIC_STATUS_INIT_FAILURE: "could not be set up",
    GenericResult.GENERIC_STATUS_INTERNAL_FAILURE: "was ended by a failure of Modal's",
    GenericResult.GENERIC_STATUS_MEMORY_MANAGER_EVICTION: "was evicted because Modal's machine ran short of memory",
}


def configure_sdk() -> None:
    """Has the SDK raise when it is throttled, and keeps the token out of debug logs."""
    logging.getLogger("hpack").setLevel(logging.INFO)  # it logs every header
    # Left alone, the SDK waits without bound, on the agent's time and unknown to the limiter.
    os.environ.setdefault("MODAL_MAX_THROTTLE_WAIT", "0")


def diagnose(error: BaseException) -> ProviderFault | None:
    if isinstance(error, exception.NotFoundError | exception.SandboxFilesystemError) and error.__context__:
        error = error.__context__  # a file transfer hides the real one
    if isinstance(error, exception.ResourceExhaustedError):
        details = getattr(error, "_grpc_details", None) or ()  # the public `details` is deprecated, with no successor
        waits = [detail.retry_after_secs for detail in details if isinstance(detail, RPCRetryPolicy)]
        return ProviderFault(FaultKind.BUSY, max(waits, default=None))
    if isinstance(error, exception.AuthError | exception.PermissionDeniedError):
        return ProviderFault(FaultKind.DENIED)
    return ProviderFault(FaultKind.DOWN) if isinstance(error, _DOWN) else None


async def termination_of(sandbox: modal.Sandbox) -> Termination | None:
    try:
        code = await sandbox.poll.aio()
    except exception.NotFoundError:
        return Termination(f"Modal no longer has sandbox {sandbox.object_id}", is_loss=True)
    if code is None:
        return None
    loss = _LOSSES.get(final_status(sandbox))
    return Termination(f"sandbox {sandbox.object_id} {loss or f'exited with code {code}'}", is_loss=loss is not None)


def final_status(sandbox: modal.Sandbox) -> GenericResult.GenericStatus.ValueType:
    """Read why a sandbox ended. The public exit code does not tell Modal's failure from a program's exit."""
    result: GenericResult = synchronizer._translate_in(sandbox)._impl.result
    return result.status


MODAL = Provider("Modal", "MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or run `modal token new`", diagnose)


_MAX_ARGUMENT = 60_000  # bytes; Modal takes 64 KiB for all of them
_STDIN_CHUNK = 1 << 20
_LINGER_SECONDS, _FLOWING_BYTES = 2, 1 << 18
# Modal cannot kill a command, so its processes are found by a variable that they inherit.
_MARK = "SKYRL_AGENT_COMMAND"
_KILL = 'for file in $(grep -ls "$0" /proc/[0-9]*/environ); do file=${file%/*}; kill -9 "${file##*/}"; done'


class ModalCommand:
    """One command. Modal keeps its output and exit code, so reading goes on where it stopped after an outage."""

    _process: ContainerProcess[Any]

    def __init__(self, session: ProviderSession, sandbox: modal.Sandbox, timeout: float | None) -> None:
        self._session = session
        self._sandbox = sandbox
        self._timeout = timeout
        self._mark = uuid.uuid4().hex
        self._deadline = math.inf
        self._stdout, self._stderr = OutputBuffer(), OutputBuffer()

    async def run(
        self, shell: str, launcher: str, script: str, cwd: str | None, env: Mapping[str, str]
    ) -> CommandResult:
        """Run a script. `launcher` is shell text that runs the script which is appended to it."""
        data = script.encode()
        is_long = len(data) > _MAX_ARGUMENT
        # A long script goes through stdin, which needs no free disk. Modal never closes stdin by itself.
        arguments = (
            [f"""{launcher} 'eval "$(cat)"'""", shell] if is_long else [f'{launcher} "$1" < /dev/null', shell, script]
        )
        # At its own deadline the SDK reports a timeout even if Modal is down, so that one is only a backstop.
        backstop = math.ceil(self._timeout + TIMEOUTS.busy) if self._timeout else None
        # As bytes, since the SDK raises on output that is not UTF-8.
        options = {"workdir": cwd, "env": {**env, _MARK: self._mark}, "timeout": backstop, "text": False}
        try:
            self._process = await self._start_once(partial(self._sandbox.exec.aio, shell, "-c", *arguments, **options))
            if is_long:
                await self._send(data)
            self._deadline = time.monotonic() + (self._timeout or math.inf)
            code = await self._session.call(self._finish)
        except asyncio.CancelledError:
            await self._session.best_effort(self._kill)
            raise
        if code is None:
            await self._session.best_effort(self._kill)
        elif not 0 <= code < 128:  # a signal, which is also how the end of the sandbox shows
            self._session.is_suspect = True
            await self._session.check()
            if self._session.loss:
                raise SandboxLostError(self._session.loss)
        stdout, stderr = (each.whole().decode(errors="replace") for each in (self._stdout, self._stderr))
        return CommandResult(stdout=stdout, stderr=stderr, return_code=TIMED_OUT if code in (None, -1) else code)

    async def _start_once(self, start: Callable[[], Awaitable[ContainerProcess[Any]]]) -> ContainerProcess[Any]:
        """Start the command at most once, since a start that got no answer may have happened."""
        was_tried = False

        async def attempt() -> ContainerProcess[Any]:
            nonlocal was_tried
            if was_tried:
                await self._ping()  # if a shell starts now, the agent did not wreck the sandbox
                raise self._session.lose("Modal did not say whether a command had started")
            try:
                return await start()
            except Exception as error:
                was_tried = not isinstance(error, ResourceExhaustedError)
                raise

        return await self._session.call(attempt)

    async def _send(self, data: bytes) -> None:
        stdin = self._process.stdin
        for offset in range(0, len(data), _STDIN_CHUNK):
            stdin.write(data[offset : offset + _STDIN_CHUNK])
            await self._session.call(stdin.drain.aio)
        stdin.write_eof()
        await self._session.call(stdin.drain.aio)

    async def _finish(self) -> int | None:
        """Reads the output and returns the exit code, or None at the time limit. It is safe to call again."""
        streams = ((self._process.stdout, self._stdout), (self._process.stderr, self._stderr))
        readers = [asyncio.create_task(_read(*each)) for each in streams]
        waiting = asyncio.create_task(self._process.wait.aio())
        try:
            while not waiting.done():
                pending = [task for task in (waiting, *readers) if not task.done()]
                seconds = min(self._deadline - time.monotonic(), TIMEOUTS.status_interval)
                done, _ = await asyncio.wait(pending, timeout=max(0, seconds), return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                # The SDK's wait never gives up on a machine that is gone, but its poll does.
                if not done and await self._process.poll.aio() is None and time.monotonic() >= self._deadline:
                    return None
                if not done and time.monotonic() >= self._deadline:
                    await waiting
            code = waiting.result()
            await self._read_the_rest(readers)
            return code
        finally:
            for task in (waiting, *readers):
                task.cancel()
            await asyncio.gather(waiting, *readers, return_exceptions=True)

    async def _read_the_rest(self, readers: list[asyncio.Task[None]]) -> None:
        """Read on after the command has ended. A server that it left running may hold its output open for good."""
        while True:
            before = self._stdout.size + self._stderr.size
            done, pending = await asyncio.wait(readers, timeout=_LINGER_SECONDS)
            for reader in done:
                reader.result()
            if not pending:
                return
            await self._ping()  # so that a stalled connection does not pass for silence
            size = self._stdout.size + self._stderr.size
            if size - before < _FLOWING_BYTES or size > 2 * self._stdout.limit:
                return

    async def _ping(self) -> None:
        await (await self._sandbox.exec.aio("sh", "-c", ":", workdir="/")).stdout.read.aio()

    async def _kill(self) -> None:
        await (await self._sandbox.exec.aio("sh", "-c", _KILL, self._mark, workdir="/")).wait.aio()


async def _read(stream: AsyncIterable[bytes], kept: OutputBuffer) -> None:
    async for chunk in stream:
        kept.add(chunk)


HARBORS_APP = "__harbor__"
_LONGEST = 50


def tags_of(owner: Owner) -> dict[str, str]:
    """An owner as Modal's tags, whose values are a few dozen letters, digits, dots, dashes and underscores."""
    folder = urlsafe_b64encode(os.fsencode(owner.folder)).decode().rstrip("=")
    pieces = {f"{FOLDER_LABEL}.{index}": "".join(piece) for index, piece in enumerate(batched(folder, _LONGEST))}
    return {name: value[:_LONGEST] for name, value in owner.labels().items() if name != FOLDER_LABEL} | pieces


def owner_of(tags: Mapping[str, str]) -> Owner:
    folder = "".join(takewhile(bool, (tags.get(f"{FOLDER_LABEL}.{index}", "") for index in count())))
    return replace(Owner.from_labels(tags), folder=Path(os.fsdecode(urlsafe_b64decode(folder + "=="))))


class ModalInventory:
    """Implements `Inventory` for one app. Modal keeps images itself, with no quota and no list."""

    image_quota: int | None = None

    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        configure_sdk()
        self._app_name = kwargs.get("app_name", HARBORS_APP)

    async def sandboxes(self, run: str | None = None) -> list[StoredSandbox]:
        tags = MARK | ({} if run is None else {RUN_LABEL: run})

        async def listed() -> list[modal.Sandbox]:
            with suppress(NotFoundError):  # the app is made with its first sandbox
                app = await modal.App.lookup.aio(self._app_name)
                return [sandbox async for sandbox in modal.Sandbox.list.aio(app_id=app.app_id, tags=tags)]
            return []

        found = [sandbox for sandbox in await call_provider(MODAL, listed) if sandbox.returncode is None]
        labelled = zip(found, await asyncio.gather(*map(_tags, found)), strict=True)
        return [StoredSandbox(each.object_id, owner_of(labels), None) for each, labels in labelled if labels]

    async def remove(self, sandbox: StoredSandbox) -> None:
        async def terminate() -> None:
            with suppress(NotFoundError):
                await found.terminate.aio()

        found = modal.Sandbox.from_id(sandbox.id)
        if MARK.items() <= (await _tags(found)).items():
            await call_provider(MODAL, terminate)

    async def images(self) -> list[StoredImage]:
        return []

    async def remove_image(self, image: StoredImage) -> None:
        raise UserError(f"{image.name}: Modal clears its images itself, so there is none to remove.")

    async def aclose(self) -> None:
        """The SDK owns its one client."""


async def _tags(sandbox: modal.Sandbox) -> dict[str, str]:
    async def read() -> dict[str, str]:
        with suppress(NotFoundError):
            return await sandbox.get_tags.aio()
        return {}

    return await call_provider(MODAL, read)
