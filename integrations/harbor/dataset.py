"""Reads Harbor task folders."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import overload

from skyrl_agent.episode import Task
from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.registry import fetch, is_name
from skyrl_agent.integrations.harbor.task_files import not_utf8, one_line, read_text
from skyrl_agent.rollout.sampler import shuffled
from skyrl_agent.system.atomic import write_text
from skyrl_agent.system.installation import BUNDLED, BUNDLED_PREFIX, expanded

logger = logging.getLogger(__name__)


_MARKS = ("task.toml", "instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")
_NEAR_FILE = re.compile(r"(instructions?(\.(md|markdown))*|task\.(toml|tml|ya?ml)|(test|solve)\.sh)(\.txt|\.rtf)?")
_RECIPE_DATASETS = ("CodeContests", "OpenThoughts-TB-dev", "OpenThoughts-Agent-v1-RL")
_NEAR_FOLDERS = ("tests", "solution", "environment")


def task_folders(source: str, relative_to: Path = Path()) -> list[Path]:
    """Find the folders under `source` that are tasks, or were meant to be."""
    if source.startswith(BUNDLED_PREFIX):
        root = (BUNDLED / source.removeprefix(BUNDLED_PREFIX)).resolve()
    else:
        root = Path(os.path.abspath(relative_to / os.path.expanduser(source)))  # noqa: PTH100, PTH111  (a link keeps its name)
    try:
        if not root.is_dir():
            raise UserError(f"{source} {'is not a folder' if root.exists() else 'does not exist'}. {_fix(source)}")
        folders = list(_walk(root, set()))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None
    if not folders:
        packed = any(root.rglob("*.parquet"))
        fix = "Extract its parquet files with `skyrl-agent tasks prepare`." if packed else _fix(source)
        raise UserError(f"{source} holds no tasks. {fix}")
    return folders


def lacking(folder: Path, name: str) -> str:
    """What to say of a folder that needs the file `name`."""
    start, path = f"{folder} looks like a task, but", folder / name
    if path.is_symlink():
        return f"{start} its {name} is a link to {path.readlink()}, which is missing. Fix the link."
    if near := misnamed(folder, name):
        return f"{start} has no {name}. Rename {near} to {name}."
    return f"{start} has no {name}. Add it, or move the folder away."


def misnamed(folder: Path, name: str) -> str | None:
    """The file that was probably meant to be `name`, which may have a folder in it."""
    found = folder
    for part in name.split("/"):
        names = {path.name.lower(): path.name for path in found.glob("[!.]*")}
        if not (close := get_close_matches(part.lower(), names, n=1, cutoff=0.75)):
            return None
        found /= names[close[0]]
    return None if found == folder / name else str(found.relative_to(folder))


def _fix(source: str) -> str:
    if source.startswith(BUNDLED_PREFIX):
        sets = (f"{BUNDLED_PREFIX}{path.parent.name}/{path.name}" for path in sorted(BUNDLED.glob("*/*/")))
        return f"The bundled sets are {', '.join(sets)}."
    if (path := Path(source)).parent.parts[-2:] == ("data", "harbor") and path.name != "SWE-Gym":  # an adapter's work
        dataset = f"open-thoughts/{path.name}" if path.name in _RECIPE_DATASETS else f"OWNER/{path.name}"
        dataset = path.name if "@" in path.name else dataset
        return f"Run `skyrl-agent tasks prepare --dataset {dataset} --bake-test-tools` to put it there."
    return "Give a folder with instruction.md and task.toml, a folder of such folders, or a .txt file that lists them."


def is_stray(folder: Path) -> bool:
    """Whether a folder that was found only resembles a task, or is a link to nothing."""
    try:
        if _is_marked(folder):
            return False
        if _exists(str(folder)):
            os.scandir(folder).close()  # one that cannot be listed may hold tasks
    except PermissionError:
        return False
    return True


def _is_marked(folder: Path) -> bool:
    return any(_exists(f"{folder}/{mark}") for mark in _MARKS)


def _exists(path: str) -> bool:
    try:
        os.stat(path)  # noqa: PTH116
    except PermissionError:
        raise
    except OSError:
        return False
    return True


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if _is_marked(folder):
        yield folder
        return
    if (real := folder.resolve()) in seen:  # links may form a loop
        return
    seen.add(real)
    with os.scandir(folder) as scan:
        entries = sorted((e for e in scan if not e.name.startswith((".", "__"))), key=lambda entry: entry.name)
    below: list[Path] = []
    for entry in entries:
        child = folder / entry.name
        try:
            if entry.is_symlink() and not _exists(entry.path):
                below.append(child)
            elif entry.is_dir():
                below += _walk(child, seen)
        except PermissionError:
            below.append(child)
    is_near = any(_NEAR_FILE.fullmatch(name := e.name.lower().strip()) or name in _NEAR_FOLDERS for e in entries)
    # A dataset may have instructions of its own, or a part called `tests`.
    yield from [folder] if is_near and all(map(is_stray, below)) else below


_TITLE, _VERSION = "# skyrl-agent task list, version ", 1


def is_list(path: Path) -> bool:
    """Whether the file is a list that names task folders, one a line, relative to itself."""
    return os.path.isfile(path) and (path.suffix.lower() == ".txt" or has_title(path))  # noqa: PTH113  (never raises)


def has_title(path: Path) -> bool:
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(_TITLE)) == _TITLE
    return False


def listed_folders(path: Path) -> list[Path]:
    if not (folders := list(_listed_folders(path))):
        raise UserError(f"{path} lists no tasks. Write a task's folder on each line.")
    return folders


def write_list(path: Path, folders: Iterable[Path]) -> None:
    base, bundled = path.parent.resolve(), BUNDLED.resolve()
    lines = [f"{_TITLE}{_VERSION}"]
    for folder in folders:
        if folder.is_relative_to(bundled):
            lines.append(f"{BUNDLED_PREFIX}{folder.relative_to(bundled)}")
            continue
        line = os.path.relpath(folder.parent.resolve() / folder.name, base)
        line = f"./{line}" if line.startswith(("#", "~", '"', BUNDLED_PREFIX)) else line
        lines.append(line if line.isprintable() and line == line.strip() else json.dumps(line))
    write_text(path, "\n".join(lines) + "\n")


def _listed_folders(path: Path) -> Iterator[Path]:
    base = path.parent.resolve()
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
        if (title := re.match(rf"{_TITLE}(\d+)", line)) and int(title[1]) > _VERSION:
            raise UserError(f"{path} is a list of version {title[1]}. Upgrade skyrl-agent, or write the list again.")
        if "\0" in line:
            raise not_utf8(path)
        if line and not line.startswith("#"):
            try:
                yield from task_folders(_unquoted(line), base)
            except UserError as error:
                raise UserError(f"{path}:{number}: {error} A line's path starts at the list's folder.") from None


def _unquoted(line: str) -> str:
    if line.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(line))
    return line


type Source = str | os.PathLike[str]


_MAX_SHOWN = 5


@dataclass(frozen=True)
class BrokenTask:
    """A folder that was meant to be a task."""

    path: Path
    problem: str
    is_skippable: bool = False
    """It only resembles a task, and its source has real ones."""


class HarborTaskDataset(Sequence[Task]):
    """The tasks in folders, in files that list them, or in datasets of Harbor's registry, sorted by name.

    A task's id is made of its folder's name and its instruction, so it survives a move.
    """

    def __init__(self, sources: Source | Iterable[Source]) -> None:
        self._tasks, broken = find_tasks(sources)
        if problems := [folder.problem for folder in broken if not folder.is_skippable]:
            raise refusal(problems)
        for folder in broken:
            logger.warning("Skipped: %s", one_line(folder.problem))

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        return self._tasks[index]

    def shuffled(self, seed: int) -> list[Task]:
        return shuffled(self._tasks, seed)


def find_tasks(sources: Source | Iterable[Source]) -> tuple[list[Task], list[BrokenTask]]:
    """Return the tasks, and the folders that are broken. Raises UserError for a source that is missing or empty."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not listed:
        raise UserError("no task folder is given. Give a task folder, or a folder of them.")
    found = [_folders(os.fspath(source)) for source in listed]
    folders = {os.path.realpath(folder): folder for group in found for folder in group}
    needed = {os.path.realpath(folder) for group in found if all(map(is_stray, group)) for folder in group}
    tasks, broken = [], []
    for real, folder in folders.items():
        try:
            tasks.append(_read(folder))
        except UserError as error:
            broken.append(BrokenTask(folder, str(error), real not in needed and is_stray(folder)))
        except OSError as error:
            broken.append(BrokenTask(folder, f"{folder} cannot be read: {error.strerror}. Check its permissions."))
    return sorted(_with_distinct_ids(tasks, broken), key=lambda task: (task.name, task.id)), broken


def refusal(problems: Sequence[str]) -> UserError:
    """Make the error for tasks that cannot be played, from a problem for each."""
    more = f"... and {len(problems) - _MAX_SHOWN} more tasks. `skyrl-agent tasks check --static` shows them all."
    return UserError("\n".join([*problems[:_MAX_SHOWN], *[more] * (len(problems) > _MAX_SHOWN)]))


def _folders(source: str) -> list[Path]:
    if is_name(source):
        return task_folders(str(fetch(source).folder))
    path = expanded(source)
    return listed_folders(path) if is_list(path) else task_folders(source)


def _read(folder: Path) -> Task:
    has_steps = (folder / "steps").is_dir()  # each step has an instruction of its own
    needed = ("task.toml",) if has_steps else ("task.toml", "instruction.md")
    if missing := [name for name in needed if not (folder / name).is_file()]:
        if not folder.exists():
            raise UserError(f"{folder} is a link to {folder.readlink()}, which is missing. Fix or remove the link.")
        raise UserError("\n".join(lacking(folder, name) for name in missing))
    paths = sorted(folder.glob("steps/*/instruction.md")) if has_steps else [folder / "instruction.md"]
    instruction = "\n\n".join(map(read_text, paths))
    return Task(f"{folder.name}-{_digest([instruction.encode()])}", folder.name, instruction, folder)


def _with_distinct_ids(tasks: list[Task], broken: list[BrokenTask]) -> Iterator[Task]:
    """Give tasks that share a name and an instruction ids from the rest of their files."""
    by_id = defaultdict(list)
    for task in tasks:
        by_id[task.id].append(task)
    for group in by_id.values():
        if len(group) == 1:
            yield group[0]
            continue
        by_contents: dict[str, Task] = {}
        for task in group:
            assert task.path
            files = sorted(path for path in task.path.rglob("*") if path.is_file())
            digest = _digest(path.read_bytes() for path in files)
            if twin := by_contents.get(digest):
                broken.append(
                    BrokenTask(task.path, f"{twin.path} and {task.path} are copies of one task. Leave one out.")
                )
                continue
            by_contents[digest] = task
            yield replace(task, id=f"{task.id}-{digest}")


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]
