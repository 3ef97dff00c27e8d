"""The host's programs that the sandbox is made with, and how they are run."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from skyrl_agent.errors import UserError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Newer mount(8) would split the overlay's options, and refuse long ones.
HOST_ENV = {"PATH": SYSTEM_PATH, "LIBMOUNT_FORCE_MOUNT2": "always"}
USE_DOCKER = "set harbor_trial_config.environment.type=docker"
_PACKAGES = {
    "bwrap": "bubblewrap",
    "sh": "dash",
    "cp": "coreutils",
    "rm": "coreutils",
    "mount": "mount",
    "slirp4netns": "slirp4netns",
    "ip": "iproute2",
}


def program(name: str) -> str:
    """The full path of a host program."""
    search_path = os.environ.get("PATH", SYSTEM_PATH)
    return _find(name, f"{search_path}:/usr/sbin:/sbin" if name == "ip" else search_path)


@lru_cache
def _find(name: str, search_path: str) -> str:
    if found := shutil.which(name, path=search_path):
        return os.path.abspath(found)  # noqa: PTH100 - a multi-call binary needs its link's name
    package = _PACKAGES.get(name, "util-linux")
    raise UserError(
        f"The local sandbox needs `{name}`, which is not on PATH. Install it with `sudo apt-get install {package}` "
        f"or your system's equivalent, or {USE_DOCKER}."
    )


def run(argv: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, with none of the trainer's variables and out of reach of Ctrl-C."""
    return subprocess.run(
        argv, env=HOST_ENV, capture_output=True, text=True, errors="replace", start_new_session=True, **options
    )


def as_namespace_root() -> list[str]:
    """A command prefix that gives root's rights over the user's own files, in a new user namespace."""
    return [program("unshare"), "--user", "--map-root-user"]
