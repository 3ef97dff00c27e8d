"""Reads a task's files as people save them, and gives Harbor a normalized copy of a folder that needs one.

Such a copy has LF line endings, no byte-order marks, run bits on its scripts, and no links to outside files.
"""

import asyncio
import codecs
import errno
import hashlib
import logging
import os
import posixpath
import re
import shutil
import stat
import tomllib
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyrl_agent.config.loading import MAX_DEPTH, TOO_DEEP
from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.trial_folders import no_room

logger = logging.getLogger(__name__)

_HERE_DOCUMENT = re.compile(rb"""(?<!<)<<-? *['"\\]?([A-Za-z_]\w*)""")
_DEEP_KEY = re.compile(
    rf"""(?m)(?:^|[{{,])[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}"""
)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML of a bounded depth. Raises TOMLDecodeError."""
    too_deep = tomllib.TOMLDecodeError(TOO_DEEP)
    if _DEEP_KEY.search(text):  # tomllib's time grows with the square of a key's parts
        raise too_deep
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return values
    raise too_deep


def read_text(path: Path) -> str:
    """Read a UTF-8 file, without its byte-order mark and with LF line endings. Raises UserError."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    except UnicodeError:
        raise not_utf8(path) from None


def not_utf8(path: Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def one_line(text: str) -> str:
    """Replace control codes with spaces, for a warning that quotes a downloaded file's name."""
    return "".join(character if character.isprintable() else " " for character in text)


def with_unix_newlines(data: bytes) -> bytes:
    """Give a script or a settings file LF line endings and no byte-order mark, so that a shell can run it."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" not in data or b"\0" in data:  # a script may carry an archive
        return data
    if b"\n" not in data:
        return data.replace(b"\r", b"\n")
    lines = data.split(b"\n")
    end = None
    for number, line in enumerate(lines):
        # A here-document that opens on an LF line holds its carriage returns on purpose.
        if end is None or line.strip() == end:
            lines[number] = line.rstrip(b"\r")
            opening = None if end or line.endswith(b"\r") else _HERE_DOCUMENT.search(line)
            end = opening[1] if opening else None
    return b"\n".join(lines)


_STEP = r"(steps/[^/]+/)?"
_SETTINGS = re.compile(
    rf"task\.toml|{_STEP}(instruction\.md|(tests|solution)/(.*/)?\.harborignore"
    r"|(environment|tests)/(\.dockerignore|(docker-)?compose\.ya?ml))"
)
_ENTRY_POINTS = re.compile(
    rf"{_STEP}(tests/test\.sh|solution/solve\.sh|workdir/setup\.sh|(environment|tests)/Dockerfile)"
)
_PART = re.compile(rf"{_STEP}[^/]*")
# Harbor itself would follow or refuse a link in one of these places.
_READ_THROUGH = re.compile(rf"steps(/[^/]+)?|{_STEP}(instruction\.md|(tests|solution)(/.*)?|environment|workdir)")
_JUNK = re.compile(r"\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini|\._(?=.)")
_SYSTEM = re.compile(r"/(usr/(?!src/|local/share/|share/)|(bin|sbin|lib\w*|etc|proc|sys|dev(?!/shm/))(/|$))")
# A word in a command's place, or the file that an interpreter is given.
_COMMAND = re.compile(
    r"""(?:^|[;&|`!]|(?<!=)\(|\b(?:RUN|CMD|ENTRYPOINT|if|then|else|do|exec|time|timeout +\w+)\s)"""
    r"""[ \t\["']*(?:\w+=\S* +)*"""
    r"""(?P<interpreter>(?:(?:\S*/)?(?:(?:ba|da|z)?sh|python[\d.]*|pytest)|source|\.)["',]* +(?:-\S+ +|pytest +)*)?"""
    r"""["']?(?:\$\(dirname [^)]*\))?(?=(?:(?<=["'])(?P<quoted>[^"'\n$;&|]+)["'])|(?P<bare>[^\s;&|)<>`\],]+))""",
    re.MULTILINE,
)
_ABOUT_ENDINGS = re.compile(r"\b(crlf|dos|dos2unix|carriage|line.endings?)\b", re.IGNORECASE)
_TEXT_FILE = re.compile(r"(\.(sh|bash|py|md|toml|ya?ml)|ignore|Dockerfile)$")  # a program may be an archive
_MAX_SCRIPT_BYTES = 2**22


@dataclass
class TaskFiles:
    """Lists a task's files, and how a usable copy must differ. Paths are relative to `folder`, which is only read."""

    folder: Path
    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    """Those that mean the same in a sandbox."""
    private: list[str] = field(default_factory=list)
    """Those of `links` that lead to the user's private files."""
    followed: list[str] = field(default_factory=list)
    junk: list[str] = field(default_factory=list)
    rewritten: dict[str, bytes] = field(default_factory=dict)
    made_runnable: list[str] = field(default_factory=list)

    @property
    def is_needed(self) -> bool:
        return bool(self.followed or self.rewritten or self.made_runnable or any("/" in name for name in self.junk))

    def write(self, target: Path) -> None:
        target.mkdir(parents=True)
        for name in self.folders:
            (target / name).mkdir()
            (target / name).chmod(stat.S_IMODE((self.folder / name).stat().st_mode) | stat.S_IRWXU)
        for name in self.files:
            if name in self.rewritten:
                (target / name).write_bytes(self.rewritten[name])
                shutil.copymode(self.folder / name, target / name)
            else:
                shutil.copy2(self.folder / name, target / name)
        for name in self.made_runnable:
            (target / name).chmod(0o755)
        for name in self.links:
            link = self.folder / name
            (target / name).symlink_to(link.resolve() if name in self.private else link.readlink())

    def private_links(self) -> list[str]:
        return [
            f"{self.folder / name} is a link to {(self.folder / name).resolve()}, among your private files, so it "
            "stays a link. Copy the file into the task if it belongs."
            for name in self.private
        ]


def scan_task(folder: Path) -> TaskFiles:
    """Work out how the folder differs from one that a sandbox can use. Raises OSError or UserError."""
    scan = TaskFiles(folder)
    _list(scan, "", (folder.resolve(),))
    scripts = [name for name in scan.files if _ENTRY_POINTS.fullmatch(name)]
    texts = {name: _read(scan, name) for name in (*filter(_SETTINGS.fullmatch, scan.files), *scripts)}
    others = [name for name in scan.files if name not in texts]
    # Any other file may be data, with its line endings as they are on purpose, unless a script beside it runs it.
    # A script in the image may be what the agent must repair, unless the Dockerfile was saved the same way.
    shared = "environment" if "environment/Dockerfile" in scan.rewritten else None
    if _ABOUT_ENDINGS.search(texts.get("instruction.md", "")):
        shared = None
    for script in scripts:
        named = [name for name in others if posixpath.basename(name) in texts[script]]
        beside = [name for name in named if _part(name) in (_part(script), shared)]
        commands = _commands(texts[script], is_python=script.endswith(".py")) if beside else {}
        for name in beside:
            is_direct = commands.get(posixpath.basename(name))
            if is_direct is None or not _is_script(folder / name, is_direct=is_direct):
                continue
            if name not in texts:
                texts[name] = _read(scan, name)
                scripts.append(name)
            if is_direct and _part(name) == _part(script) and not (folder / name).stat().st_mode & stat.S_IXUSR:
                scan.made_runnable.append(name)
    _keep_named_junk(scan, "\n".join(text for name, text in texts.items() if not name.endswith("ignore")))
    return scan


def version_of(folder: Path) -> str:
    """A digest that changes when any of the task's files does. It reads no file, so each trial can afford it."""
    scan = TaskFiles(folder)
    try:
        _list(scan, "", (folder.resolve(),))
        stats = [os.stat(f"{folder}/{name}") for name in scan.files]  # noqa: PTH116
        stats += [os.lstat(f"{folder}/{name}") for name in scan.links]
    except OSError:  # `scan_task` reports it
        return ""
    stamps = [(info.st_size, info.st_mtime_ns, info.st_ctime_ns) for info in stats]
    return hashlib.sha256(ascii((scan.folders, scan.files, stamps)).encode()).hexdigest()[:16]


def _list(scan: TaskFiles, prefix: str, above: tuple[Path, ...]) -> None:
    with os.scandir(f"{scan.folder}/{prefix}") as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        if name == ".git":
            continue
        if (junk := _JUNK.match(entry.name)) and junk[0] in (entry.name, "._"):
            scan.junk.append(name)
        else:
            _add(scan, name, entry, above)


def _add(scan: TaskFiles, name: str, entry: "os.DirEntry[str] | Path", above: tuple[Path, ...]) -> None:
    if entry.is_symlink():
        if not _is_followed(scan, name, above):
            scan.links.append(name)
            return
        scan.followed.append(name)
        above = (*above, Path(entry).resolve())
    if entry.is_dir():
        scan.folders.append(name)
        _list(scan, f"{name}/", above)
    elif entry.is_file():
        scan.files.append(name)


def _is_followed(scan: TaskFiles, name: str, above: tuple[Path, ...]) -> bool:
    link = scan.folder / name
    if not os.path.exists(link):  # noqa: PTH110  (it never raises)
        return False
    end, target = link.resolve(), posixpath.normpath(posixpath.join(posixpath.dirname(name), link.readlink()))
    stays = _part(target) == _part(name) and not _ENTRY_POINTS.fullmatch(name)
    is_loop = any(place.is_relative_to(end) for place in (*above, link.parent.resolve()))
    if stays or is_loop or (_SYSTEM.match(str(end)) and not _SYSTEM.match(str(above[0]))):
        return False
    # A downloaded task must not be able to carry the user's keys into a sandbox.
    home = Path.home().resolve()
    if end.is_relative_to(home) and (top := end.relative_to(home).parts[:1]) and top[0].startswith("."):
        is_data = end.is_relative_to(home / ".cache") and "blobs" in end.parts
        if not is_data and not above[0].is_relative_to(home.joinpath(*end.relative_to(home).parts[:3])):
            if _READ_THROUGH.fullmatch(name):
                raise UserError(
                    f"{link} is a link to {end}, among your private files. Copy it into the task if it belongs."
                )
            scan.private.append(name)
            return False
    return True


def _part(name: str) -> str:
    """Return the folder, such as `tests`, with which the file goes into a sandbox."""
    found = _PART.match(name)
    assert found
    return found[0]


def _read(scan: TaskFiles, name: str) -> str:
    with open(f"{scan.folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123  (pathlib doubles the time)
        saved = file.read()
    # No shell or parser reads such a file, so every episode would score 0.
    if b"\0" in saved.partition(b"\n")[0] and _TEXT_FILE.search(name):
        raise not_utf8(scan.folder / name)
    if (data := with_unix_newlines(saved)) != saved:
        scan.rewritten[name] = data
    return data.decode(errors="replace")


def _commands(script: str, *, is_python: bool) -> dict[str, bool]:
    """The names of the files that it runs, and for each whether it does so with no interpreter."""
    commands: dict[str, bool] = {}
    script = re.sub(r"(?m)^\s*#.*", "", script).replace("\\\n", " ")
    if is_python:
        script = "\n".join(re.findall(r"(?:subprocess\.\w+|os\.system)\(\s*(.*)", script))
    for found in _COMMAND.finditer(script):
        word = found["quoted"] or found["bare"].strip("\"'")
        if "=" not in word and (found["interpreter"] or "/" in word or word.endswith(".sh")):
            name = posixpath.basename(word)
            commands[name] = commands.get(name, False) or not found["interpreter"]
    return commands


def _is_script(path: Path, *, is_direct: bool) -> bool:
    if path.stat().st_size > _MAX_SCRIPT_BYTES:
        return False
    return not is_direct or path.suffix in (".sh", ".bash") or with_unix_newlines(path.read_bytes()).startswith(b"#!")


def _keep_named_junk(scan: TaskFiles, text: str) -> None:
    """Keep the junk files that the task names, since it may be about them."""
    for name in list(scan.junk):
        kind = _JUNK.match(posixpath.basename(name))
        if kind and re.search(rf"(?<![\w)\]]){re.escape(kind[0])}", text):
            scan.junk.remove(name)
            _add(scan, name, scan.folder / name, (scan.folder.resolve(),))


_KEPT_IDLE = 64
_PLAYED = ("task.toml", "instruction.md", "environment", "tests", "steps")


class NormalizedCopies:
    """Keeps a normalized copy of each task that needs one. Each process makes its own, so nodes share nothing."""

    def __init__(self, scratch: Callable[[], Path]) -> None:
        self.versions: dict[Path, str] = {}
        """Of each task's files, when the task was last used."""
        self._scratch = scratch
        self._clean: set[Path] = set()
        self._made: dict[Path, asyncio.Lock] = {}  # by the copy's path, the least lately used first
        self._users = Counter[Path]()

    @asynccontextmanager
    async def usable(self, folder: Path) -> AsyncIterator[Path]:
        """Yields `folder` itself if it is clean, and else a copy that lasts as long as the block.

        A copy keeps its path until the task's files change.
        """
        version = version_of(folder)
        if self.versions.get(folder, version) != version:
            self._clean.discard(folder)
            logger.warning(
                "The files of %s have changed, and later episodes use the new ones. If the task has been graded, "
                "resuming this run needs trainer.allow_changed_tasks=true.",
                one_line(str(folder)),
            )
        is_known = self.versions.get(folder) == version
        self.versions[folder] = version
        scan = None
        if folder not in self._clean and not (is_known and self._place(folder) in self._made):
            scan = _readable_scan(folder)
            if not scan.is_needed:
                self._clean.add(folder)
        if folder in self._clean:
            yield folder
            return
        copy = self._place(folder)
        lock = self._made[copy] = self._made.pop(copy, asyncio.Lock())
        self._users[copy] += 1
        try:
            async with lock:
                if not copy.exists():
                    await asyncio.to_thread(_write, scan or _readable_scan(folder), copy)
            yield copy
        finally:
            self._users -= Counter([copy])
            for idle in [made for made in self._made if made not in self._users][:-_KEPT_IDLE]:
                del self._made[idle]
                shutil.rmtree(idle.parent, ignore_errors=True)

    def as_saved(self, text: str, folder: Path) -> str:
        """Returns `text`, naming the user's files in place of their copies."""
        return text if folder in self._clean else text.replace(str(self._place(folder)), str(folder))

    def _place(self, folder: Path) -> Path:
        digest = hashlib.sha256(os.fsencode(f"{folder}:{self.versions.get(folder)}")).hexdigest()[:16]
        return self._scratch().resolve() / "tasks" / digest / folder.name


def _readable_scan(folder: Path) -> TaskFiles:
    try:
        scan = scan_task(folder)
        for name in scan.files if scan.is_needed else ():
            (folder / name).open("rb").close()
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}. Make the task's files readable."
        if not error.filename or any(Path(error.filename).is_relative_to(folder / part) for part in _PLAYED):
            raise UserError(problem) from None
        logger.warning("%s Until then it is played as it was saved.", one_line(problem))
        return TaskFiles(folder)
    for problem in scan.private_links():
        logger.warning("%s", one_line(problem))
    return scan


def _write(scan: TaskFiles, copy: Path) -> None:
    draft = copy.with_name(uuid.uuid4().hex)  # the thread of a cancelled episode may still be at work
    try:
        scan.write(draft)
        draft.rename(copy)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if copy.exists():
            return
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the machine's fault, and not this task's
            raise no_room(copy.parent) from None
        raise UserError(f"{scan.folder} cannot be copied for a sandbox: {error}. Make its files readable.") from None
