"""What the Daytona and Modal environments share: their start, their stop, and transfers that a full disk survives."""

import asyncio
import errno
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

from harbor.environments.base import BaseEnvironment
from harbor.models.task.config import TaskOS

from skyrl_agent.integrations.harbor.patches import EnvironmentPatches
from skyrl_agent.sandboxes import cloud
from skyrl_agent.sandboxes.cloud import CloudLifecycle
from skyrl_agent.sandboxes.in_place import RESERVE

_ENTRY_BYTES = 1 << 14  # so that many empty files count too

# Room that is set aside on a sandbox's disk, so that an episode which fills the disk can still be graded. It has two
# parts, since the logs are fetched while the agent's processes still run, and those may take what is freed.
_LOGS, _TESTS = "logs", "tests"
# A file system can run out of files as well as of bytes.
_MAKE_RESERVE = f"""
for part in {_LOGS} {_TESTS}; do
  mkdir -p {RESERVE}/$part && cd {RESERVE}/$part || exit
  fallocate -l 16M bytes || head -c 16777216 /dev/zero > bytes
  for name in {{1..256}}; do : > $name; done
done
"""


class CloudSandbox[Inner: CloudLifecycle[Any]](EnvironmentPatches, BaseEnvironment):
    """Goes before Harbor's provider among a sandbox's bases. Harbor's class sets `inner` up, and runs Compose in it."""

    inner: Inner
    _reserved: frozenset[str] = frozenset()

    @override
    async def start(self, force_build: bool) -> None:
        harbors_start = super().start  # type: ignore[safe-super]

        async def set_up() -> None:
            await harbors_start(force_build)
            if self.os is not TaskOS.WINDOWS:
                await self.exec(_MAKE_RESERVE, cwd="/", user="root")
                self._reserved = frozenset({_LOGS, _TESTS})

        await self.inner.start(set_up)

    @override
    async def stop(self, delete: bool) -> None:
        await self.inner.stop(delete)

    def loss(self) -> str | None:
        return self.inner.loss()

    async def wait_lost(self) -> str:
        return await self.inner.wait_lost()

    async def send_file(self, source_path: Path | str, target_path: str) -> None:
        await self.inner.upload_file(source_path, target_path)

    async def fetch_file(self, source_path: str, target_path: Path | str) -> None:
        await self.inner.download_file(source_path, target_path)
        if source_path.startswith("/tmp/runtime_download_"):  # Harbor's name for the archive of a folder
            await asyncio.to_thread(_check_archive, target_path)

    async def _free_reserve(self) -> None:
        if self._reserved:
            self._reserved = frozenset()
            await self.exec(f"rm -rf {RESERVE}", cwd="/", user="root")

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        if target_dir.rstrip("/") == "/tests":
            await self._free_reserve()
        with self._losing_if_host_is_full():
            await super().upload_dir(source_dir, target_dir)  # type: ignore[safe-super]

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Copy a folder out, freeing room if need be. Harbor first packs it into an archive on the sandbox's disk."""
        with self._losing_if_host_is_full():
            try:
                await super().download_dir(source_dir, target_dir)  # type: ignore[safe-super]
                return
            except RuntimeError:
                if _LOGS not in self._reserved:
                    raise
            self._reserved -= {_LOGS}
            await self.exec(f"rm -rf {RESERVE}/{_LOGS}", cwd="/", user="root")
            await super().download_dir(source_dir, target_dir)  # type: ignore[safe-super]

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        with self._losing_if_host_is_full():
            await super().download_file(source_path, target_path)  # type: ignore[safe-super]

    @contextmanager
    def _losing_if_host_is_full(self) -> Iterator[None]:
        """Turn a full disk here into a loss. Harbor would take it for something missing in the sandbox."""
        try:
            yield
        except Exception as error:
            cause: BaseException | None = error
            while cause and not (isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)):
                cause = cause.__cause__
            if cause:
                raise self.inner.session.lose(f"this machine's disk is full: {cause}") from error
            raise

    # For these, Harbor's Daytona provider raises if the path does not exist, and its Modal provider lists the whole
    # folder. Their base class asks the shell.
    @override
    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return await BaseEnvironment.is_dir(self, path, user)

    @override
    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return await BaseEnvironment.is_file(self, path, user)


def _check_archive(path: Path | str) -> None:
    """Refuse too large an archive of a folder. Harbor would unpack any amount, on the event loop."""
    size = 0
    with tarfile.open(path, "r|*") as archive:
        for entry in archive:
            size += entry.size + _ENTRY_BYTES
            if size > cloud.MAX_DOWNLOAD:
                raise OSError("a folder in the sandbox holds too much to download")
