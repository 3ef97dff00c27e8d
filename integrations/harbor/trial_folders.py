"""Harbor's folder for each trial: where it lies while the trial runs, and what is left of it afterwards."""

import errno
import json
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock

logger = logging.getLogger(__name__)

MAX_KEPT = 20
_PREFIX = "skyrl-agent-trials-"
_KEPT_FILE_BYTES, _KEPT_BYTES = 2**20, 2**23
_STORED_FILE_BYTES, _STORED_BYTES = 2**14, 2**16
_LEAST_FREE_BYTES, _LEAST_FREE_FILES = 2**20, 16
_MAX_HONEST_BYTES, _MAX_HONEST_FILES = 2**26, 4096
# The messages, the verifier's output and the run's config have places of their own.
_NOT_STORED = {"config.json", "lock.json", "result.json", "test-stdout.txt", "manifest.json"}

type Redact = Callable[[str], str]


def no_room(folder: Path) -> OSError:
    return OSError(errno.ENOSPC, f"the disk that holds {folder} is full. Make room, or set TMPDIR to another disk")


class TrialFolders:
    """Holds the folders of running trials, and keeps a redacted copy of those that the user may need.

    Harbor writes keys into a running trial's folder, so that lies outside the run's, where only we can read.
    """

    def __init__(self, kept: Path, *, keeps_all: bool) -> None:
        self._kept = kept
        self._keeps_all = keeps_all

    @cached_property
    def scratch(self) -> Path:
        _sweep()
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = FileLock(folder / "held", thread_local=False)
        lock.acquire()
        (folder / "in-use").touch()
        weakref.finalize(self, _remove, folder, lock)
        return folder

    def lacks_room(self, name: str) -> bool:
        """Whether the disk is too full to take the trial's reward, and the trial's own logs are not the cause.

        Otherwise an agent could dodge a 0 by leaving huge logs.
        """
        disk = os.statvfs(self.scratch)
        blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
        has_bytes = not disk.f_blocks or blocks * disk.f_frsize >= _LEAST_FREE_BYTES
        if has_bytes and (not disk.f_files or disk.f_favail >= _LEAST_FREE_FILES):
            return False
        sizes = [path.lstat().st_size for path in (self.scratch / name).rglob("*")]
        return sum(sizes) < _MAX_HONEST_BYTES and len(sizes) < _MAX_HONEST_FILES

    def close(self, name: str, redact: Redact, *, has_failed: bool) -> None:
        folder = self.scratch / name
        try:
            if self._keeps_all or (has_failed and len(list(self._kept.glob("*"))) < MAX_KEPT):
                limits = (2**62, 2**62) if self._keeps_all else (_KEPT_FILE_BYTES, _KEPT_BYTES)
                for path, data in _contents(folder, *limits):
                    (self._kept / name / path).parent.mkdir(parents=True, exist_ok=True)
                    text = redact(data.decode(errors="surrogateescape"))
                    (self._kept / name / path).write_bytes(text.encode(errors="surrogateescape"))
        except OSError as error:  # the episode's verdict stands
            logger.warning("The logs of trial %s cannot be kept in %s: %s.", name, self._kept, error.strerror)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def small_files(self, name: str, redact: Redact) -> dict[str, str]:
        """The trial's result and its small text files, by their paths."""
        folder = self.scratch / name
        files = {}
        with suppress(OSError, ValueError):
            result = json.loads((folder / "result.json").read_bytes())
            files["result.json"] = json.dumps({key: value for key, value in result.items() if _is_stored(key, value)})
        for path, data in _contents(folder, _STORED_FILE_BYTES, _STORED_BYTES, _adds_something):
            if data and b"\0" not in data:
                files[os.fsencode(path).decode(errors="replace")] = data.decode(errors="replace")
        return {path: redact(text) for path, text in files.items()}


def _is_stored(key: str, value: object) -> bool:
    return value is not None and key not in ("config", "agent_result", "trial_uri")


def _adds_something(path: Path) -> bool:
    return path.name not in _NOT_STORED and "trajectory" not in path.name


def _contents(
    folder: Path, most_each: int, most: int, is_wanted: Callable[[Path], bool] = lambda _: True
) -> Iterator[tuple[Path, bytes]]:
    """The end of each file. Harbor's own come first, since the agent can fill its folders."""
    paths = [parent / name for parent, _, names in folder.walk() for name in names]
    for path in sorted(paths, key=lambda path: (not {"agent", "artifacts"}.isdisjoint(path.parts), len(path.parts))):
        if most > 0 and is_wanted(path) and not path.is_symlink() and path.is_file():
            with suppress(OSError), path.open("rb") as file:
                size = path.stat().st_size
                file.seek(max(0, size - most_each))
                data = file.read(min(size, most_each))
                most -= len(data) + 512  # so that a million empty files count too
                yield path.relative_to(folder), data


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()


def _sweep() -> None:
    """Remove what killed processes left."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/in-use"):
        with suppress(OSError), FileLock(marker.with_name("held"), blocking=False):
            shutil.rmtree(marker.parent, ignore_errors=True)
