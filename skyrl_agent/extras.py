"""How to add packages to the environment that is running."""

import shutil
from importlib.util import find_spec


def install_command(packages: str) -> str:
    """The scripts' environment has no pip, and a bare `pip` there would be another Python's."""
    installer = "pip" if find_spec("pip") else "uv pip" if shutil.which("uv") else ".tools/bin/uv pip"
    return f"{installer} install {packages}"


def how_to_install(extra: str) -> str:
    command = install_command(f"-e '.[{extra}]'")
    return f"Install it with `{command}` in skyrl-agent's checkout"
