"""One command in a Daytona sandbox. It has a session of its own, whose end would kill what it left running."""

import asyncio
import math
import shlex
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from daytona import AsyncSandbox, DaytonaConflictError, SessionExecuteRequest
from harbor.environments.base import ExecResult

from skyrl_agent.integrations.harbor.sandboxes.cloud.link import Link
from skyrl_agent.integrations.harbor.sandboxes.cloud.patience import Backoff
from skyrl_agent.integrations.harbor.sandboxes.conventions import TIMED_OUT
from skyrl_agent.integrations.harbor.sandboxes.daytona.connection import REQUEST_SECONDS

_KILL_SECONDS = 2  # between asking a command that is out of time to end, and killing it
_REPORT_SECONDS = 10  # after that, for a session whose shell the command killed


def command_line(
    script: str, shell: str, cwd: str | None, env: Mapping[str, str], timeout: float | None, user: str | int | None
) -> str:
    words = [*shlex.split(shell), script]
    if env:
        words = ["env", *(f"{name}={value}" for name, value in env.items()), *words]
    if timeout:
        words = ["timeout", "-k", str(_KILL_SECONDS), f"{timeout:g}", *words]
    line = (f"cd {shlex.quote(cwd)} && " if cwd else "") + shlex.join(words)
    if user is None:
        return line
    name = f'"$(id -nu {user})"' if str(user).isdecimal() else shlex.quote(str(user))
    return f"su {name} -s /bin/bash -c {shlex.quote(line)}"


async def run_command(link: Link, sandbox: AsyncSandbox, line: str, timeout: float | None) -> ExecResult:
    process, session, was_sent = sandbox.process, uuid.uuid4().hex, False

    async def open_session() -> None:
        with suppress(DaytonaConflictError):  # our own, whose answer went missing
            await process.create_session(session, request_timeout=REQUEST_SECONDS)

    async def launch() -> str:
        nonlocal was_sent
        if was_sent and (began := (await process.get_session(session, request_timeout=REQUEST_SECONDS)).commands):
            return began[0].id  # only the answer was lost, and a command must not run twice
        was_sent = True
        request = SessionExecuteRequest(command=line, run_async=True)
        return (await process.execute_session_command(session, request, timeout=REQUEST_SECONDS)).cmd_id

    async def exit_code() -> int | None:
        return (await process.get_session_command(session, command, request_timeout=REQUEST_SECONDS)).exit_code

    await link.call(open_session)
    code = None
    try:
        command = await link.call(launch)
        running, limit = Backoff(), (timeout or math.inf) + _KILL_SECONDS + _REPORT_SECONDS
        while (code := await link.call(exit_code)) is None and running.elapsed < limit:
            await asyncio.sleep(min(0.05 + running.elapsed / 2, 1))  # most commands take far less than a second
        logs = await link.call(partial(process.get_session_command_logs, session, command, REQUEST_SECONDS))
    finally:
        if code is None:
            await link.try_briefly(lambda: process.delete_session(session))
    return ExecResult(stdout=logs.stdout, stderr=logs.stderr, return_code=TIMED_OUT if code is None else code)
