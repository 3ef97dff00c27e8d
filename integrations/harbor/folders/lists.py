"""A text file that names task folders, one a line, relative to itself."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.folders.finding import task_folders
from skyrl_agent.integrations.harbor.folders.text import plain, read_text
from skyrl_agent.locations import BUNDLED, BUNDLED_PREFIX
from skyrl_agent.runs.atomic import write_text

_TITLE, _VERSION = "# skyrl-agent task list, version ", 1


def is_list(path: Path) -> bool:
    return os.path.isfile(path) and (path.suffix.lower() == ".txt" or has_title(path))  # noqa: PTH113  (never raises)


def has_title(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return plain(file.read(4 * len(_TITLE) + 4)).startswith(_TITLE.encode())
    return False


def listed_folders(path: Path) -> list[Path]:
    if not (folders := list(_folders(path))):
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


def _folders(path: Path) -> Iterator[Path]:
    base = path.parent.resolve()
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
        if (title := re.match(rf"{_TITLE}(\d+)", line)) and int(title[1]) > _VERSION:
            raise UserError(f"{path} is a list of version {title[1]}. Upgrade skyrl-agent, or write the list again.")
        if "\0" in line:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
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
