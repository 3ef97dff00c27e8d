"""Puts staged tasks into the output folder, whole, and without losing anything that someone else put there."""

import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.prepare.staging import (
    FOLDER,
    Fingerprints,
    RowRefusedError,
    StagedTask,
    fingerprints,
)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class LedgerRecord:
    source: str  # a digest of the row; empty while the task is being repaired
    baking: str
    files: frozenset[tuple[str, str]]  # paths, with the fingerprints that we gave them


class TaskLedger:
    """Records what was written to an output folder, on disk, so that memory does not grow with the dataset.

    Only the process that holds the folder's lock may use it.
    """

    def __init__(self, path: Path) -> None:
        self._dataset = ""
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")  # so the log needs no shared memory, which NFS lacks
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            self.close()
            raise UserError(
                f"{path} has format {version}, and this skyrl-agent reads {FORMAT_VERSION}. "
                "Upgrade it, or give another --output_dir."
            )
        self._db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA user_version = {FORMAT_VERSION};
            CREATE TABLE IF NOT EXISTS tasks (path TEXT PRIMARY KEY, source TEXT, baking TEXT, files TEXT);
            CREATE TABLE IF NOT EXISTS datasets (name TEXT PRIMARY KEY);
            CREATE TABLE IF NOT EXISTS owners (path TEXT PRIMARY KEY, dataset TEXT);
            DROP TABLE IF EXISTS seen;
            CREATE TABLE seen (path TEXT PRIMARY KEY, source TEXT, place TEXT) WITHOUT ROWID;
        """)

    def close(self) -> None:
        self._db.close()

    def datasets(self) -> list[str]:
        """Returns the datasets that were prepared into this folder. An early release recorded none."""
        return [name for (name,) in self._db.execute("SELECT name FROM datasets")]

    def begin_dataset(self, name: str) -> None:
        """Record the dataset that this run's tasks come from."""
        if len(earlier := self.datasets()) == 1:  # an earlier release did not record it for each task
            self._db.execute("INSERT OR IGNORE INTO owners SELECT path, ? FROM tasks", earlier)
        self._db.execute("REPLACE INTO datasets VALUES (?)", [name])
        self._dataset = name

    def other_owner(self, path: str) -> str | None:
        """Return the dataset that wrote the task, if that is known and is not this run's."""
        row = self._db.execute("SELECT dataset FROM owners WHERE path = ?", [path]).fetchone()
        return row[0] if row and row[0] != self._dataset else None

    def take_ownership(self, path: str) -> None:
        self._db.execute("REPLACE INTO owners VALUES (?, ?)", [path, self._dataset])

    def get(self, path: str) -> LedgerRecord | None:
        row = self._db.execute("SELECT source, baking, files FROM tasks WHERE path = ?", [path]).fetchone()
        return LedgerRecord(row[0], row[1], frozenset(map(tuple, json.loads(row[2])))) if row else None

    def put(self, path: str, record: LedgerRecord) -> None:
        files = json.dumps(sorted(record.files))
        self._db.execute("REPLACE INTO tasks VALUES (?, ?, ?, ?)", [path, record.source, record.baking, files])

    def claim(self, path: str, source: str, where: str) -> tuple[str, str] | None:
        """Takes `path` for this run. If an earlier row has it, returns that row's digest and place."""
        if first := self._db.execute("SELECT source, place FROM seen WHERE path = ?", [path]).fetchone():
            return first[0], first[1]
        below = "SELECT path FROM seen WHERE path > ? AND path < ? LIMIT 1"
        other = self._db.execute(below, [f"{path}/", f"{path}0"]).fetchone()  # 0 comes after /
        above = path
        while not other and (above := above.rpartition("/")[0]):
            other = self._db.execute("SELECT path FROM seen WHERE path = ?", [above]).fetchone()
        if other:
            raise RowRefusedError(f"it and the task {other[0]} would lie one inside the other")
        place = where.encode(errors="backslashreplace").decode()
        self._db.execute("INSERT INTO seen VALUES (?, ?, ?)", [path, source, place])
        return None

    def count_others(self, output: Path) -> int:
        """Count the tasks of earlier runs that this run's dataset does not have."""
        paths = self._db.execute("SELECT path FROM tasks WHERE path NOT IN (SELECT path FROM seen)")
        return sum((output / path).is_dir() for (path,) in paths)


STATE_FOLDER = ".prepare"
_ESSENTIAL = ("instruction.md", "task.toml", "tests/test.sh")
_MOVE_IT = "Move the folder away to get the dataset's version"


class WritePlan(NamedTuple):
    outcome: str  # written, repaired, updated or unchanged
    carry_out: Callable[[], object]  # once the staged files and the ledger are on the disk
    record: LedgerRecord | None = None  # for the ledger, once the result is on the disk too


class OutputFolder:
    """Decides how each staged task is written, repaired or updated in the output folder."""

    def __init__(self, root: Path, ledger: TaskLedger, notify: Callable[[str], None]) -> None:
        self._root, self._ledger, self._notify = root, ledger, notify

    def is_intact(self, path: str, record: LedgerRecord) -> bool:
        """Whether every recorded file is there, with its size."""
        try:
            for name, kind in record.files:
                size = os.lstat(f"{self._root}/{path}/{name}").st_size
                if kind.startswith("file ") and size != int(kind.split()[1]):
                    return False
        except OSError:
            return False
        return True

    def plan(self, path: str, source: str, staged: StagedTask) -> WritePlan:
        """Decides how to put a task in place, and tells the ledger what the task may hold meanwhile."""
        target, record = self._root / path, LedgerRecord(source, staged.baking, frozenset(staged.files.items()))
        step = self._root
        for part in path.split("/"):
            step /= part
            if step.is_symlink() or (step.exists() and not step.is_dir()):
                raise RowRefusedError(f"{step} is in the way: it is a link or a file. Move it away")
        target.parent.mkdir(parents=True, exist_ok=True)
        # A task is repaired out of sight. The next run finds it there after a cut, so the name is part of format 1.
        workspace = self._root / STATE_FOLDER / "mending" / hashlib.sha256(path.encode()).hexdigest()[:32]
        if workspace.exists() and target.exists():
            raise RowRefusedError(
                f"{workspace} holds it, from a run that was cut short, and {target} exists too. {_MOVE_IT}"
            )
        folder = workspace if workspace.exists() else target
        if not folder.exists():
            self._ledger.put(path, record)
            self._ledger.take_ownership(path)
            return WritePlan("written", lambda: staged.folder.rename(target))

        old, present = self._ledger.get(path), fingerprints(folder)
        if old and old.source != source and old.files != record.files and (other := self._ledger.other_owner(path)):
            raise RowRefusedError(
                f"{target} is a different task, from the dataset {other}. Give each dataset its own --output_dir, "
                "or move that folder away"
            )
        if not old:
            self._ledger.take_ownership(path)
        ours = old.files if old else self._adopt(path, folder, present, staged)
        write, remove = _changes(present, staged.files, ours)
        if not write and not remove and folder == target:
            return WritePlan("unchanged", lambda: None, record)
        self._ledger.put(path, LedgerRecord("", staged.baking, ours | record.files))

        def repair() -> None:
            workspace.parent.mkdir(exist_ok=True)
            folder.rename(workspace)
            _apply(write, remove, staged, workspace)
            workspace.rename(target)

        return WritePlan("updated" if old and old.source and old.files != record.files else "repaired", repair, record)

    def _adopt(self, path: str, folder: Path, present: Fingerprints, staged: StagedTask) -> frozenset[tuple[str, str]]:
        """What may be replaced in a folder of which there is no record: another tool's work, or the user's."""
        shared = {name: kind for name, kind in present.items() if name in staged.files}
        differing = [
            name
            for name, kind in shared.items()
            if kind != staged.files[name] and not _is_start_of(folder / name, staged.folder / name)
        ]
        is_whole = all(name in present for name in _ESSENTIAL if name in staged.files)
        odd = [name for name in differing if is_whole or not present[name].startswith("file ")]
        if odd:
            raise RowRefusedError(f"{folder} was not written by this command, and its {odd[0]} differs. {_MOVE_IT}")
        if differing:
            replaced = self._root / STATE_FOLDER / "replaced"
            replaced.mkdir(exist_ok=True)
            keep = Path(tempfile.mkdtemp(prefix=f"{Path(path).name[:40]}-", dir=replaced))
            for name in differing:
                (keep / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, keep / name)
            self._notify(f"{path} was incomplete. What it had as {', '.join(differing)} is kept in {keep}")
        return frozenset(shared.items())


def _changes(
    present: Fingerprints, wanted: Fingerprints, ours: frozenset[tuple[str, str]]
) -> tuple[list[str], list[str]]:
    """What to write and what to remove. The user's edit stays, unless the dataset has changed the same file."""
    theirs = {name for name, kind in present.items() if (name, kind) not in ours}
    holds_theirs = {str(parent) for name in theirs for parent in Path(name).parents}
    write = []
    for name, kind in wanted.items():
        if present.get(name) == kind:
            continue
        if name not in theirs and name not in holds_theirs:
            write.append(name)
        elif kind == FOLDER or (name, kind) not in ours:
            raise RowRefusedError(
                f"its {name} was edited, and would have to change, so it is left as it was. {_MOVE_IT}"
            )
    spare = (name for name in reversed(present) if name not in theirs and name not in holds_theirs)
    return write, [name for name in spare if wanted.get(name) != present[name]]


def _apply(write: list[str], remove: list[str], staged: StagedTask, folder: Path) -> None:
    for path in (folder / name for name in remove):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()
    for name in write:
        if staged.files[name] == FOLDER:
            (folder / name).mkdir()
        else:
            (staged.folder / name).rename(folder / name)


def _is_start_of(part: Path, whole: Path) -> bool:
    """Whether `part` is `whole` cut short or with another mode, so that replacing it loses nothing."""
    if any(path.is_symlink() or not path.is_file() for path in (part, whole)):
        return False
    with part.open("rb") as first, whole.open("rb") as second:
        while block := first.read(2**20):
            if block != second.read(len(block)):
                return False
    return True
