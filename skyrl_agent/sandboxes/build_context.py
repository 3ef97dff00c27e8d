"""Reads a Dockerfile's build context: which files a build can see, and which tasks can share an image."""

import hashlib
import os
import posixpath
import re
import stat
import tarfile
from functools import lru_cache
from pathlib import Path

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def content_key(folder: Path) -> str:
    """A hash of a folder's names, bytes, links and executable bits. It is the same on every machine."""
    return _hash(_listing(str(folder)) if folder.exists() else [])[:24]


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """A filter for `TarFile.add`. In an image or a container, the host's ids mean nothing."""
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _listing(folder: str) -> list[tuple[str, int, int, object]]:
    """Paths stay text, since a run's start does this for every task."""
    entries: list[tuple[str, int, int, object]] = []
    with os.scandir(folder) as scan:
        for entry in scan:
            mode, content = _content(entry.path)
            inside = _listing(entry.path) if stat.S_ISDIR(mode) else content
            entries.append((entry.name, stat.S_IFMT(mode), mode & stat.S_IXUSR, inside))
    return sorted(entries)


class BuildContext:
    """The files of a folder that its .dockerignore lets through."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        candidates = (self._folder / "Dockerfile.dockerignore", self._folder / ".dockerignore")
        self.ignore_file = next(filter(Path.is_file, candidates), None)
        rules = _ignore_rules(self.ignore_file)
        self._paths: set[Path] = {self._folder}
        for parent, folders, files in self._folder.walk():
            for path in (parent / name for name in (*folders, *files)):
                verdicts = [keep for pattern, keep in rules if pattern.fullmatch(str(path.relative_to(self._folder)))]
                if not verdicts or verdicts[-1]:
                    while path not in self._paths:  # a file let back in brings its folders along
                        self._paths.add(path)
                        path = path.parent

    def digest(self) -> str:
        paths = sorted(self._paths - {self._folder})
        return _hash([(str(path.relative_to(self._folder)), _content(str(path))) for path in paths])

    def __contains__(self, path: Path) -> bool:
        return path in self._paths

    def files(self, pattern: str) -> list[Path]:
        """The files that a COPY of `pattern` would take."""
        sources = set(self.find(pattern))
        return sorted(path for path in self._paths if path.is_file() and not sources.isdisjoint((path, *path.parents)))

    def find(self, pattern: str) -> list[Path]:
        """The files and folders that a source of COPY names. Raises ValueError if there is none."""
        relative = posixpath.normpath(f"/{pattern}").lstrip("/")  # as in Docker, `..` cannot leave the context
        matches = self._folder.glob(relative) if relative else [self._folder]
        if found := sorted(path for path in matches if path in self._paths):
            return found
        raise ValueError(f"{pattern} is not in {self._folder}, or .dockerignore leaves it out")


def _ignore_rules(path: Path | None) -> list[tuple[re.Pattern[str], bool]]:
    rules = []
    for line in map(str.strip, path.read_text(errors="replace").splitlines() if path else []):
        if line and not line.startswith("#"):
            pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
            tokens = re.findall(r"\*\*/?|\[\^?[\w.-]+\]|\\?.", pattern)
            regex = "".join(_WILDCARDS.get(t) or (t if t[0] == "[" and t != "[" else re.escape(t[-1])) for t in tokens)
            rules.append((re.compile(f"{regex}(?:/.*)?"), line.startswith("!")))
    return rules


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _content(path: str) -> tuple[int, str]:
    info = os.lstat(path)
    if stat.S_ISREG(info.st_mode):
        # Small files are cheap to read again, and may change twice within one tick of the clock.
        hash_file = _hash_file if info.st_size > 1 << 16 else _hash_file.__wrapped__
        return info.st_mode, hash_file(path, info.st_size, info.st_ctime_ns)
    return info.st_mode, str(Path(path).readlink()) if stat.S_ISLNK(info.st_mode) else ""


@lru_cache(maxsize=1 << 16)
def _hash_file(path: str, *version: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()
