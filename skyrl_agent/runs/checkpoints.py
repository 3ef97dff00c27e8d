"""A run's checkpoints: writing them, and choosing the one to resume from."""

import itertools
import json
import logging
import os
import pickletools
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from skyrl_agent.errors import UserError
from skyrl_agent.runs.manifest import read_config, read_manifest, write_manifest
from skyrl_agent.system.atomic import atomic_path

logger = logging.getLogger(__name__)

type Identity = dict[str, str | int]
"""The settings that a run cannot change when it resumes, by config key."""

_MANIFEST = "checkpoint.json"
_ZIP_END_BYTES = 22


def step_folder(parent: Path, step: int) -> Path:
    return parent / f"global_step_{step}"


def saved_steps(parent: Path) -> list[int]:
    names = (re.fullmatch(r"global_step_(\d+)", path.name) for path in parent.glob("global_step_*"))
    return sorted(int(name[1]) for name in names if name)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    identity: Identity

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        if not (path / _MANIFEST).is_file():
            raise UserError(f"{path}: is not a checkpoint. Give a folder like RUN_DIR/checkpoints/global_step_10.")
        manifest = read_manifest(path / _MANIFEST)
        return cls(path, manifest["step"], manifest["identity"])

    def damage(self) -> str | None:
        """What is wrong with its files."""
        expected = read_manifest(self.path / _MANIFEST).get("checksums")
        if expected is None:
            return _missing_or_cut(self.path)
        found = _checksums(self.path, [name for name in expected if (self.path / name).is_file()])
        wrong = [name for name in expected if found.get(name) != expected[name]]
        return f"{wrong[0]} is {'not as it was written' if wrong[0] in found else 'missing'}" if wrong else None


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or the newest of the run there. None if it is neither."""
    if os.path.isfile(path / _MANIFEST):  # noqa: PTH113  (a hub name may be no path at all)
        if damage := (given := Checkpoint.read(path)).damage():
            raise UserError(f"{path}: cannot be loaded: {damage}. Give another checkpoint.")
        return given
    if not os.path.isfile(path / "run.json"):  # noqa: PTH113
        return None
    folder = Path(read_config(path).get("trainer", {}).get("ckpt_path") or path / "checkpoints")
    if latest := Checkpoints(folder, {}).newest_whole():
        return latest
    raise UserError(
        f"{path}: is a run with no checkpoint in it. Give a checkpoint or an export, such as global_step_10."
    )


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    identity: Identity

    def latest(self) -> Checkpoint | None:
        steps = saved_steps(self.folder)
        return Checkpoint.read(step_folder(self.folder, steps[-1])) if steps else None

    def newest_whole(self) -> Checkpoint | None:
        """Find the newest undamaged checkpoint, and warn of each newer one. Raises UserError if all are damaged."""
        faults: list[str] = []
        for step in reversed(saved_steps(self.folder)):
            path = step_folder(self.folder, step)
            if not (damage := _damage(path, step)):
                for fault in faults:
                    logger.warning("%s Falling back to %s.", fault, path.name)
                return Checkpoint.read(path)
            faults.append(f"{path}: cannot be loaded: {damage}.")
        if faults:
            raise UserError(f"{faults[0]} No older checkpoint is whole. Restore one, or set run_dir to a new folder.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints after `step`, so that they are kept and no run reads them."""
        for newer in (step_folder(self.folder, saved) for saved in saved_steps(self.folder) if saved > step):
            names = (newer.with_name(f"damaged_{number}_{newer.name}") for number in itertools.count(1))
            newer.rename(next(name for name in names if not name.exists()))

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        with atomic_path(step_folder(self.folder, step)) as draft:
            draft.mkdir()
            write(draft)
            files = [
                str(path.relative_to(draft))
                for path in draft.rglob("*")
                if path.is_file() and path.name != "config.yaml"
            ]
            manifest = {"step": step, "identity": self.identity, "checksums": _checksums(draft, files)}
            write_manifest(draft / _MANIFEST, manifest)


def _damage(path: Path, step: int) -> str | None:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        kinds = [
            type(part) for part in (manifest["format_version"], manifest["identity"], manifest.get("checksums", {}))
        ]
        is_whole = manifest["step"] == step and kinds == [int, dict, dict]
    except (OSError, ValueError, KeyError, TypeError):
        is_whole = False
    return Checkpoint.read(path).damage() if is_whole else f"its {_MANIFEST} is missing or unreadable"


def _missing_or_cut(path: Path) -> str | None:
    """Find what is wrong with a checkpoint that has no checksums.

    The index is a pickle, read here and not run; shards are zip archives.
    """
    try:
        values = {value for _, value, _ in pickletools.genops((path / ".metadata").read_bytes())}
    except (OSError, ValueError):
        return ".metadata is missing or unreadable"
    for name in sorted(value for value in values if isinstance(value, str) and value.endswith(".distcp")):
        if not (path / name).is_file():
            return f"{name} is missing"
        with (path / name).open("rb") as file:
            file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - _ZIP_END_BYTES))
            if not size or not file.read().startswith(b"PK\x05\x06"):
                return f"{name} is cut short"
    return None


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        crc = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**22):
                crc = zlib.crc32(block, crc)
            return f"{file.tell()}:{crc:08x}"

    with ThreadPoolExecutor(16) as threads:  # there is a file for each rank
        return dict(zip(names, threads.map(checksum, names), strict=True))


def check_same_run(where: Path, stored: Identity, current: Identity) -> None:
    changed = [
        f"{key} was {stored[key]}, and is now {now}" for key, now in current.items() if stored.get(key, now) != now
    ]
    if changed:
        raise UserError(
            f"{where} holds another run: {'; '.join(changed)}.\n"
            "Set run_dir (and trainer.ckpt_path, if you use it) to a new folder, or put the settings back to resume."
        )
