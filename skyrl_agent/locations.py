"""Where the package finds files: the tasks that ship with it, its cache, and a user's paths."""

import os
from pathlib import Path

BUNDLED_PREFIX = "bundled:"
"""Starts a data source that is under BUNDLED."""
BUNDLED = Path(__file__).with_name("bundled_tasks")


def expanded(path: str | Path) -> Path:
    """With `~` replaced. A mistyped one stays, to be reported as a path that does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "skyrl-agent"
