"""The cache folder: finished images, and the scratch folders of running sandboxes. Processes may share it."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import subprocess
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.sandboxes.local.cgroups import claim_group, remove_group
from skyrl_agent.integrations.harbor.sandboxes.local.programs import as_namespace_root, program
from skyrl_agent.integrations.harbor.sandboxes.options import OPTIONS_KEY
from skyrl_agent.threads import in_thread

_FORMAT = 1  # raise it when the contents of an image folder change


def digest(*parts: object) -> str:
    return hashlib.sha256(repr((_FORMAT, parts)).encode()).hexdigest()[:32]


class Scratch:
    """A folder that is in use for as long as its lock is held. The kernel frees the lock of a killed process."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self._lock = lock
        self._held = contextlib.ExitStack()

    def own_groups(self, groups: Sequence[Path]) -> None:
        """Make control groups that go with the folder. They are noted first, so that a sweep finds them anywhere."""
        os.write(self._lock, b"".join(bytes(path) + b"\0" for path in groups))
        for path in groups:
            self._held.callback(os.close, claim_group(path))

    def remove(self) -> None:
        try:
            groups = [Path(os.fsdecode(name)) for name in os.pread(self._lock, 1 << 16, 0).split(b"\0")[:-1]]
            remaining = [path for path in groups if not remove_group(path)]
            try:
                self.path.rmdir()  # enough if a disk of its own covered it
            except OSError:
                # `rm` copes with any depth, and namespace root with any permissions, that a sandbox left behind.
                command = [*as_namespace_root(), program("rm"), "-rf", "--", str(self.path)]
                if subprocess.run(command, capture_output=True, start_new_session=True).returncode:
                    shutil.rmtree(self.path, ignore_errors=True)
            if not self.path.exists() and not remaining:
                self.path.with_suffix(".lock").unlink(missing_ok=True)
        finally:
            self._held.close()
            os.close(self._lock)


class Cache:
    def __init__(self, cache_dir: Path) -> None:
        self.path = cache_dir / "sandboxes"

    def create(self) -> None:
        try:
            # Private, since sandboxes write here under the user's own id, set-user-id files included.
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in ("images", "locks", "scratch"):
                (self.path / name).mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot write the sandbox cache {self.path}: {error.strerror}. "
                f"Set {OPTIONS_KEY}.cache_dir to a folder that you can write."
            ) from None

    def scratch(self) -> Scratch:
        while True:
            path = self.path / "scratch" / uuid.uuid4().hex
            if (lock := _try_lock(path.with_suffix(".lock"))) is not None:  # else a sweep got there first
                path.mkdir()
                return Scratch(path, lock)

    def sweep(self) -> None:
        """Remove the scratch folders and control groups of processes that were killed."""
        for path in (self.path / "scratch").glob("*.lock"):
            if (lock := _try_lock(path)) is not None:
                Scratch(path.with_suffix(""), lock).remove()

    @contextlib.asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[None]:
        while (lock := _try_lock(self.path / "locks" / key)) is None:
            await asyncio.sleep(0.03)
        try:
            yield
        finally:
            os.close(lock)

    async def image_folder(self, key: str, fill: Callable[[Path], Awaitable[None]]) -> Path:
        """The folder for `key`. If there is none, one caller fills it while all others wait; it appears whole."""
        folder = self.path / "images" / key
        if folder.exists():
            return folder
        async with self.locked(key):
            if not folder.exists():
                scratch = self.scratch()
                try:
                    draft = scratch.path / "image"
                    draft.mkdir()
                    await fill(draft)
                    draft.rename(folder)
                finally:
                    await in_thread(scratch.remove)
        return folder


def _try_lock(path: Path) -> int | None:
    import fcntl  # Windows lacks it, and must get as far as the message that points to Docker

    lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(lock).st_nlink:  # its last holder may have removed it
            return lock
    os.close(lock)
    return None
