"""Runs one sandbox at Daytona: its creation, its commands and its removal.

For commands, the daemon's sessions will not do. They drop NULs, never close their input, wait for background children,
keep all output, and need room on the sandbox's disk. So a plain request starts a supervisor, which runs the
command, keeps the start and the end of its output as base64, and leaves the result in a memory file system. Every
request is short and safe to repeat, so a lost answer neither loses the command nor runs it twice.
"""

import asyncio
import base64
import math
import posixpath
import re
import secrets
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast, override

from daytona import (
    AsyncSandbox,
    CreateSandboxFromImageParams,
    CreateSandboxFromSnapshotParams,
    CreateSnapshotParams,
    DaytonaError,
    DaytonaForbiddenError,
    DaytonaNotFoundError,
    Image,
    Resources,
)

from skyrl_agent.errors import UserError
from skyrl_agent.sandboxes.cloud import TIMEOUTS, Backoff, CloudLifecycle, ProviderSession, Termination
from skyrl_agent.sandboxes.commands import TIMED_OUT, CommandResult, OutputBuffer, change_folder, refuse_invalid
from skyrl_agent.sandboxes.daytona.client import (
    DAYTONA,
    REQUEST_SECONDS,
    Connection,
    DaytonaStatus,
    connected,
    note_accepted_key,
)
from skyrl_agent.sandboxes.daytona.images import (
    PREFIX,
    USER_FILES,
    BuildError,
    definition,
    ensure_snapshot,
    has_template,
    is_active,
)

PROGRAMS = ("base64", "cat", "dd", "env", "grep", "rm", "sed", "sleep", "tail")
"""What the scripts below need of an image."""

_POLL_SECONDS = 10  # that one request waits for the command to end
_SLACK_SECONDS = 30  # more, before the daemon gives up on the request
_MAX_BAD_ANSWERS = 4  # in a row. A command may kill or freeze the shell that waits for it.
_KILLED = 137
_LINE_BYTES = 57  # in a line of base64
_BLOCK_LINES = 1024

# These scripts are POSIX, since the machine that runs a compose task has no bash.
_FUNCTIONS = r"""
_folders='/dev/shm /dev /tmp'
_save() {
  for _folder in $_folders; do
    (umask 77; printf '%s\n' "$2" > "$_folder/.skyrl-agent-$_id.$1") && return
    rm -f "$_folder/.skyrl-agent-$_id.$1"
  done 2> /dev/null
  return 1
}
_find() { for _folder in $_folders; do _file=$_folder/.skyrl-agent-$_id.$1; [ -s "$_file" ] && return; done; false; }
_runs() { [ -n "$_pid" ] && [ -e "/proc/$_pid/cwd" ]; }
_report() {
  if _runs; then echo "$_id running $_pid"; return; fi
  printf '%s ended ' "$_id"
  for _part in code out err; do _find $_part && { cat "$_file" || return; }; printf ,; done
}
"""
# A background child may keep the pipes open, so the end of the output is marked by repeating $_end, often enough to
# flush every buffer. What such a child prints later is drained, lest it block or die of SIGPIPE. `set -m` gives a
# job a process group of its own, and keeps a shell from making it ignore SIGINT.
_LAUNCH = r"""
_keep() {
  exec 4<&0
  _save "$1" "$( ( { base64; exec cat > /dev/null; } <&4 & ) | sed -n -e "\%$_pattern%{p;=;q;}" -e p |
    { dd bs=$_block count=$_blocks iflag=fullblock; tail -n $_tail; } )"
}
_run() {
  set -m
  (eval "$_line") < /dev/null 2>&3 3>&- &
  set +m
  _save group $!
  wait $!
  _save code $?
  kill -CONT 0
  for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13; do _end=$_end$_end; done
  printf %s "$_end"
  printf %s "$_end" >&3
}
for _folder in $_folders; do for _old in $_read; do set -- "$@" "$_folder/.skyrl-agent-$_old".*; done; done
[ $# = 0 ] || rm -f "$@"
if _find pid; then
  read -r _pid < "$_file"
elif _save pid 0; then
  exec 2> /dev/null
  set -m
  ({ _run | _keep out 3>&-; } 3>&1 | _keep err) < /dev/null > /dev/null 2>&1 &
  _pid=$!
  _save pid $_pid
  trap : USR1
  (sleep $_seconds; kill -USR1 $$) < /dev/null > /dev/null 2>&1 &
  set +m
  wait $_pid
  kill -9 -$! $!
else
  echo "there is no room in any of $_folders"
  exit
fi
_report
"""
_POLL = r"""
while _runs && [ $((_polls -= 1)) -ge 0 ]; do sleep 0.2; done
_report
"""
# Those that left the command's process group are found by a variable that they inherit. The first line keeps a launch
# that is still on its way from starting.
_KILL = r"""
_find pid || _save pid 0
if _find group; then read -r _group < "$_file"; kill -9 "-$_group"; fi
for _file in $(grep -ls "SKYRL_AGENT_COMMAND=$_id" /proc/[0-9]*/environ); do
  _file=${_file%/*}
  kill -9 "${_file##*/}"
done
"""
# As Docker does it. `su` is the second choice: it needs a name for the user, and its PAM modules may change PATH.
_SWITCH_USER = r"""
while IFS=: read -r _name _ _uid _gid _ _home _; do
  [ "$_user" = "$_name" ] || [ "$_user" = "$_uid" ] && break
done < /etc/passwd
if [ "${_uid:-$_user}" != "$(id -u)" ]; then
  export SKYRL_AGENT_LINE="$_line" SKYRL_AGENT_PATH="$PATH"
  [ "${HOME:-/root}" != /root ] || export HOME="${_home:-/}"
  _line='PATH=$SKYRL_AGENT_PATH; set -- "$SKYRL_AGENT_LINE"; unset SKYRL_AGENT_LINE SKYRL_AGENT_PATH; eval "$1"'
  if [ -n "$_name" ]; then _groups=--init-groups; else _groups=--clear-groups; fi
  case $(setpriv --help 2>&1) in *--init-groups*)
    exec setpriv --reuid "${_uid:-$_user}" --regid "${_group:-${_gid:-0}}" $_groups "${BASH:-sh}" -c "$_line"
  esac
  exec su "${_name:-$_user}" -s "${BASH:-/bin/sh}" -c "$_line"
fi
eval "$_line"
"""


def _command_line(script: str, shell: str, enter: str, env: Mapping[str, str], user: str | int | None) -> str:
    """Shell code that runs `enter`, to change the folder, and then becomes the command."""
    words = ["env", "--", *(f"{name}={value}" for name, value in env.items())] if env else []
    line = f"{enter}exec {shlex.join([*words, *shlex.split(shell), script])}"
    if user is None:
        return line
    name, _, group = str(user).partition(":")
    return _assign(user=name, group=group, line=line) + _SWITCH_USER


class DaytonaCommands:
    """The commands of one sandbox."""

    def __init__(self, session: ProviderSession, sandbox: AsyncSandbox) -> None:
        self._session, self._sandbox = session, sandbox
        self._read: list[str] = []  # commands whose results the next launch removes

    async def run(self, line: str, timeout: float | None) -> CommandResult:
        name, end, limit = secrets.token_hex(8), secrets.token_hex(8), OutputBuffer().limit
        blocks = math.ceil(limit / 2 / _LINE_BYTES / _BLOCK_LINES)
        head = _assign(id=name, end=end, pid="") + _FUNCTIONS
        launch = _assign(
            line=f"export SKYRL_AGENT_COMMAND={name}\n{line}",
            pattern=base64.b64encode(end[:9].encode()).decode(),
            block=77 * _BLOCK_LINES,
            blocks=blocks,
            tail=blocks * _BLOCK_LINES + 3,
            seconds=f"{min(timeout or math.inf, _POLL_SECONDS):f}",
            read=" ".join(self._read),
        )
        self._read = []
        clock, is_late = Backoff(), False
        try:
            answer = await self._ask(name, head + launch + _LAUNCH)
            while isinstance(answer, int):
                if is_late:
                    return CommandResult(stdout="", stderr="", return_code=TIMED_OUT)
                seconds = min((timeout or math.inf) - clock.elapsed, _POLL_SECONDS)
                is_late = seconds <= 0
                polls = math.ceil(5 * (_POLL_SECONDS if is_late else seconds))
                poll = _assign(pid=answer, polls=polls) + (_KILL if is_late else "") + _POLL
                answer = await self._ask(name, head + poll)
        except asyncio.CancelledError:
            await self._session.best_effort(partial(self._send, head + _KILL))
            raise
        self._read.append(name)
        code, *streams = answer
        stdout, stderr = (_decode(text, end, limit) for text in streams)
        return CommandResult(stdout=stdout, stderr=stderr, return_code=TIMED_OUT if is_late else int(code or _KILLED))

    async def _ask(self, name: str, script: str) -> int | tuple[str, ...]:
        """The supervisor's process id while it runs, and then the exit code and both outputs as it saved them."""
        backoff = Backoff()
        for _ in range(_MAX_BAD_ANSWERS):
            text = await self._session.call(partial(self._send, script))
            if running := re.search(rf"{name} running (\d+)", text):
                return int(running[1])
            if ended := re.search(rf"{name} ended (\d*)\n?,([^,]*),([^,]*),", text):
                return ended.groups()
            await backoff.pause()
        self._session.is_suspect = True
        raise RuntimeError(f"the sandbox's shell no longer works: {text.strip()[:200]}")

    async def _send(self, script: str) -> str:
        """The daemon's shell may be zsh. A pipe keeps the script, and any key in it, out of the list of processes."""
        command = f'printf %s {shlex.quote(script)} | "$(command -v bash || echo sh)"'
        try:
            return (await self._sandbox.process.exec(command, "/", timeout=_POLL_SECONDS + _SLACK_SECONDS)).result
        except DaytonaError as error:
            if error.status_code != 408:
                raise
            return str(error)


def _assign(**values: object) -> str:
    return " ".join(f"_{name}={shlex.quote(str(value))}" for name, value in values.items()) + "\n"


def _decode(text: str, end: str, limit: int) -> str:
    """`text` is the first and the last lines of an output's base64, and then the number of all its lines."""
    output, lines = OutputBuffer(limit), text.split()
    with suppress(ValueError, IndexError):  # the command killed the processes that read its output
        skipped = int(lines.pop()) - len(lines)
        output.add(base64.b64decode("".join(lines)).partition(end[:9].encode())[0])
        output.size += max(skipped, 0) * _LINE_BYTES
    return output.whole().decode(errors="replace")


type Params = CreateSandboxFromImageParams | CreateSandboxFromSnapshotParams

# Deleted at once, a sandbox that the agent shut down would look like one that Daytona lost.
_KEEP_STOPPED_MINUTES = 10
# For an image that names no folder, the daemon starts at home, where Docker starts in /.
_INSPECT = f"""
if [ "$DAYTONA_USER_HOME_AS_WORKDIR" = true ]; then echo /; else pwd; fi
for file in {" ".join(USER_FILES)}; do [ -s $file ] && read -r noted < $file && break; done; echo "$noted"
for program in {" ".join(PROGRAMS)}; do command -v $program > /dev/null || echo $program; done
"""


@dataclass(frozen=True)
class DaytonaRequest:
    """What a task asks of Daytona."""

    environment_dir: Path
    build_seconds: float
    from_snapshot: Callable[[str], Params]
    """Gives the SDK's parameters for the task's sandbox, as does `from_image`."""
    from_image: Callable[[Image], Params]
    keeps_snapshot: bool | None = None
    """By default it does, unless the task is only evaluated."""
    auto_delete_minutes: int | None = None
    builds_inside: bool = False
    """Whether the sandbox builds images of its own once it runs, as for a Compose task."""
    is_windows: bool = False


class DaytonaSdkSandbox(CloudLifecycle[AsyncSandbox]):
    """One sandbox at Daytona. Within `start`, call `connect`, `choose_image` and `create`."""

    provider = DAYTONA
    _connection: Connection
    _commands: DaytonaCommands
    _status: DaytonaStatus

    def __init__(self, task: DaytonaRequest, client_options: Mapping[str, Any]) -> None:
        super().__init__()
        self._task, self._client_options = task, client_options
        self._auto_delete = _KEEP_STOPPED_MINUTES if task.auto_delete_minutes is None else task.auto_delete_minutes
        self._wanted: CreateSnapshotParams | None = None
        self._workdir = "/"
        self.image_user: str | None = None
        """Whom the image names, if that is not root."""

    async def build_image(self, prebuilt: str | None, resources: Resources | None) -> None:
        async def build() -> None:
            async with connected(self._client_options) as connection:
                wanted = await asyncio.to_thread(definition, self._task.environment_dir, prebuilt, resources)
                await self._has_snapshot(connection, wanted)

        await self.session.admit(build, needs_room=False)

    async def connect(self) -> Connection:
        self._connection = await self._held.enter_async_context(connected(self._client_options))
        return self._connection

    async def has_template(self, name: str) -> bool:
        return await has_template(self._connection.client, name)

    async def choose_image(self, prebuilt: str | None, resources: Resources | None) -> Params:
        self._wanted = await asyncio.to_thread(definition, self._task.environment_dir, prebuilt, resources)
        return await self._params_for(self._wanted)

    async def create(self, params: Params, labels: Mapping[str, str]) -> AsyncSandbox:
        try:
            await self._create_building_once(params, labels)
        except DaytonaError as error:
            if "BUILD_FAILED" in str(error):
                raise self._build_error(error) from None
            if not self._was_rejected(error):
                raise
            if "only ephemeral" in str(error).lower() and self._auto_delete:  # a rule of some regions
                self._auto_delete = 0
            elif self._wanted and self._wanted.name in str(error):  # removed, or deactivated, since we looked
                self._connection.snapshots.forget(self._wanted.name)
                params = await self._params_for(self._wanted)
            else:
                raise
            await self._create_building_once(params, labels)
        if not self._task.is_windows:
            await self._inspect_image()
        return self.running()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        shell: str = "bash -c",
        user: str | int | None = None,
        *,
        is_default_cwd: bool,
    ) -> CommandResult:
        self.running()
        enter = change_folder(posixpath.join(self._workdir, cwd or ""), is_default=is_default_cwd)
        line = _command_line(command, shell, enter, env or {}, user)
        return refuse_invalid(line) or await self._commands.run(line, timeout_sec)

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.request(lambda sandbox: sandbox.fs.upload_file(str(source_path), target_path))

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.request(lambda sandbox: sandbox.fs.download_file(source_path, str(target_path)))

    @override
    async def wait_lost(self) -> str:
        async def watch() -> None:
            while not self._task.is_windows:
                if not self.session.is_open or not await self._status.watch(self.session):
                    await asyncio.sleep(TIMEOUTS.first_backoff)

        watching = asyncio.create_task(watch())
        try:
            return await super().wait_lost()
        finally:
            watching.cancel()

    async def _params_for(self, wanted: CreateSnapshotParams) -> Params:
        if await self._has_snapshot(self._connection, wanted):
            return self._task.from_snapshot(wanted.name)
        return self._task.from_image(cast(Image, wanted.image))

    async def _has_snapshot(self, connection: Connection, wanted: CreateSnapshotParams) -> bool:
        if self._task.keeps_snapshot is False:
            return False
        if self._task.keeps_snapshot is None and self._lease.is_held_out:  # it would fill the quota for a few uses
            return await is_active(connection.client, wanted.name)
        try:
            return await connection.snapshots.get(wanted.name, partial(ensure_snapshot, connection.client, wanted))
        except BuildError as error:
            raise self._build_error(error) from None

    def _build_error(self, error: Exception) -> UserError:
        return UserError(f"{self._task.environment_dir}: Daytona could not build its image: {error}")

    async def _inspect_image(self) -> None:
        answer = await self.session.call(partial(self.running().process.exec, _INSPECT, timeout=REQUEST_SECONDS))
        lines = answer.result.splitlines()
        if len(lines) < 2 or not lines[0].startswith("/"):
            raise RuntimeError(f"the sandbox's shell does not work: {answer.result.strip()[:200]}")
        self._workdir, user, *missing = lines
        self.image_user = None if user in ("", "0:0") else user
        if missing:
            folder = self._task.environment_dir
            raise UserError(f"{folder}: its image lacks {', '.join(missing)}. Install that in the image.")

    async def _create_building_once(self, params: Params, labels: Mapping[str, str]) -> None:
        """Create the sandbox. With no snapshot the first builds the image, and the rest find it in Daytona's cache."""
        builds, seconds = isinstance(params, CreateSandboxFromImageParams), self._task.build_seconds

        async def request() -> AsyncSandbox:
            ours = {
                "name": PREFIX + self._token,
                "labels": {**labels, **self._lease.owner.labels()},
                "ttl_minutes": math.ceil(self.lifetime(seconds if builds or self._task.builds_inside else 0) / 60),
                "auto_delete_interval": self._auto_delete,
            }
            return await self._connection.client.create(params.model_copy(update=ours), timeout=seconds)

        async def create() -> None:
            sandbox = await self._create(request)
            self._commands, self._status = DaytonaCommands(self.session, sandbox), DaytonaStatus(sandbox)
            note_accepted_key()

        if builds and self._wanted:
            await self._connection.first_builds.get(self._wanted.name, create)
        if self._sandbox is None:
            await create()

    @override
    def _was_rejected(self, error: BaseException) -> bool:
        is_refusal = isinstance(error, DaytonaError) and (error.status_code or 0) // 100 == 4
        return is_refusal and "waiting for sandbox" not in str(error)  # the SDK's prefix once it has made one

    @override
    async def _find(self) -> AsyncSandbox | None:
        with suppress(DaytonaNotFoundError):
            return await self._connection.client.get(PREFIX + self._token, request_timeout=REQUEST_SECONDS)
        return None

    @override
    async def _remove(self, sandbox: AsyncSandbox) -> None:
        try:
            with suppress(DaytonaNotFoundError):
                await sandbox.delete()
        except DaytonaForbiddenError:  # a key that may not delete; a stopped sandbox deletes itself
            await sandbox.stop()

    @override
    async def _check_status(self, is_silent: bool) -> Termination | None:
        return await self._status.check_status(is_silent)

    @override
    async def _is_host_down(self) -> bool:
        return await self._status.is_host_down()
