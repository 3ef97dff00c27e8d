"""Where the package keeps files: the tasks that ship with it, and its cache."""

import os
from pathlib import Path

BUNDLED_PREFIX = "bundled:"
"""Starts a data source that is under BUNDLED."""
BUNDLED = Path(__file__).with_name("bundled_tasks")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "skyrl-agent"
