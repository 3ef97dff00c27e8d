"""What the fake clouds share: an account with a quota and faults to order, whose sandboxes are local ones."""

import asyncio
import io
import math
import re
import shutil
import tarfile
import tempfile
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from harbor.environments.base import ExecResult
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from skyrl_agent.integrations.harbor.sandboxes.local.environment import LocalSandbox
from skyrl_agent.sandboxes.cloud import TIMEOUTS

# The host's folders bring no PAM. This is `su USER -s SHELL -c COMMAND`.
_SU = '#!/bin/sh\n[ "$1" = root ] || { echo "su: user $1 does not exist" >&2; exit 1; }\nexec "$3" -c "$5"\n'


class FaultError(Exception):
    """`kind` is busy, down or denied."""

    def __init__(self, kind):
        self.kind = kind


class InertMachine:
    """Runs nothing. It takes as long as a `sleep` asks, ends the grader's scripts, and always holds a reward of 1."""

    async def exec(self, command, *_, **__):
        if asked := re.search(r"; sleep ([\d.]+)", command):
            await asyncio.sleep(float(asked[1]))
        if "say workdir" in command:
            return ExecResult(stdout="workdir\0/app\0", stderr="", return_code=0)
        end = "".join(*re.findall(r"printf %s%s (\w{8}) (\w{8})", command) or [""])
        submits = re.search(r"; echo (COMPLETE_\w+)", command)
        stdout = submits[1] if submits else "1\0" * 5 * ("date +%s" in command) + end
        return ExecResult(stdout=stdout, stderr="", return_code=0)

    async def download_file(self, _, target):
        with tarfile.open(target, "w:gz") as archive:
            member = tarfile.TarInfo("reward.txt")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"1"))

    async def upload_file(self, *_):
        await asyncio.sleep(0)

    async def stop(self, delete):
        await asyncio.sleep(0)


@dataclass
class Box:
    """A sandbox as the provider knows it. `state` is starting, running, exited (by its own doing) or gone."""

    id: str
    name: str
    labels: dict
    lifetime: float
    request: dict
    state: str = "starting"
    is_mute: bool = False
    machine: object = None
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf


class FakeCloud:
    """Lives on a loop of its own. A request's operation is create, build, exec, result, transfer, status or remove."""

    def __init__(self, kind):
        self.kind = kind
        self.overrides = [f"harbor_trial_config.environment.type={kind}", "harbor_trial_config.environment.kwargs={}"]
        self.quota = math.inf
        self.retry_after = None
        self.is_inert = False
        self.sandbox_options = {"stand_ins": {"*": "host"}, "cgroups": False, "loop_devices": False}
        self.storage_mb = None
        self.boxes = {}
        self.builds = 0
        self.asked = Counter()
        self.refusals = 0
        self.peak = 0
        self._faults = {}
        self._gates = {}
        self.folder = Path(tempfile.mkdtemp(prefix=f"fake-{kind}-"))
        self.loop = asyncio.new_event_loop()

    @property
    def live(self):
        return [box for box in list(self.boxes.values()) if box.state != "gone"]

    def fail(self, operations, kind, times=math.inf):
        """The next requests for these operations, or for all if "*", raise a fault of this kind."""
        self._faults.update({operation: [kind, times] for operation in operations.split()})

    def recover(self):
        self._faults.clear()

    @contextmanager
    def holding(self, step):
        """Requests stand still at `step`: a request's operation, or `answer`, when a sandbox exists but its maker has
        not been told. Yields an event that is set once one does."""
        self._gates[step] = reached = threading.Event()
        try:
            yield reached
        finally:
            del self._gates[step]

    async def kill(self, sandbox):
        """End it from outside."""
        await self.run(self.end(self.boxes[sandbox.sandbox_id]))

    async def shut_down(self, sandbox):
        """As if a command had ended its first process, which a local sandbox does not allow."""
        await self.run(self.end(self.boxes[sandbox.sandbox_id], "exited"))

    async def run(self, coroutine):
        """From any other loop. Like a request that was sent, it cannot be called back."""
        return await asyncio.shield(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self.loop)))

    def busy_share(self):
        """Of the quota, from the first sandbox's start to the last one's end."""
        boxes = self.boxes.values()
        span = max(box.ended for box in boxes) - min(box.began for box in boxes)
        return sum(box.ended - box.began for box in boxes) / span / self.quota

    async def reach(self, step):
        while gate := self._gates.get(step):
            gate.set()
            await asyncio.sleep(0.01)

    async def receive(self, operation):
        self.asked[operation] += 1
        await self.reach(operation)
        fault = self._faults.get(operation) or self._faults.get("*")
        if fault and fault[1] > 0:
            fault[1] -= 1
            raise FaultError(fault[0])

    def reserve(self, name, labels, lifetime, request):
        if len(self.live) >= self.quota:
            self.refusals += 1
            raise FaultError("busy")
        box = Box(f"sb-{uuid.uuid4().hex[:22]}", name, labels, lifetime, request)
        self.boxes[box.id] = box
        self.peak = max(self.peak, len(self.live))
        return box

    async def build(self, context):
        self.builds += 1
        if not self.is_inert:
            await self._machine(context).build_image()

    async def boot(self, box, context):
        machine = InertMachine() if self.is_inert else self._machine(context, self.has_network(box))
        if not self.is_inert:
            await machine.start(force_build=False)
        if not self.is_inert and self.sandbox_options.get("stand_ins") == {"*": "host"}:
            await machine.exec('printf %s "$SU" > /usr/local/bin/su; chmod +x /usr/local/bin/su', env={"SU": _SU})
        box.machine = machine
        if box.state == "starting":
            box.state = "running"
        else:
            await machine.stop(delete=True)

    async def end(self, box, state="gone"):
        box.state, box.ended = state, min(box.ended, time.monotonic())
        if box.machine:
            await box.machine.stop(delete=True)

    def new_path(self):
        return self.folder / uuid.uuid4().hex

    def has_network(self, box):
        """Whether it was asked for with the network. It gets one only if `sandbox_options` allow that too."""
        return True

    def _machine(self, context, has_network=True):
        arguments = (
            context,
            "fake",
            "fake",
            TrialPaths(self.new_path()),
            EnvironmentConfig(storage_mb=self.storage_mb),
        )
        return LocalSandbox(*arguments, **self.sandbox_options | ({} if has_network else {"episode_network": False}))

    async def open(self):
        """Begin to serve."""

    async def close(self):
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.gather(*map(self.end, self.boxes.values()))

    @contextmanager
    def serving(self):
        """It also shortens the waits of this process's sandboxes."""
        thread = threading.Thread(target=self.loop.run_forever, name=f"fake-{self.kind}", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self.open(), self.loop).result()
            with (
                mock.patch.multiple(TIMEOUTS, first_backoff=0.05, status_interval=0.5),
                mock.patch("skyrl_agent.sandboxes.local.container.resume_tmux", lambda _: None),  # no cloud does that
            ):
                yield self
        finally:
            asyncio.run_coroutine_threadsafe(self.close(), self.loop).result()
            self.loop.call_soon_threadsafe(self.loop.stop)
            thread.join()
            self.loop.close()
            shutil.rmtree(self.folder)
