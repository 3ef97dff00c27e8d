"""Finds a user's own class or function by its dotted path."""

import importlib
import sys
from pathlib import Path
from typing import Any


def imported(path: str) -> Any:
    """`package.module:name` or `package.module.name`. The module may also be in the working directory."""
    module, _, attribute = path.rpartition(":" if ":" in path else ".")
    here, top = Path.cwd(), module.partition(".")[0]
    if top.isidentifier() and str(here) not in sys.path and (any(here.glob(f"{top}.py")) or (here / top).is_dir()):
        sys.path.append(str(here))  # last, so that it hides nothing
    return getattr(importlib.import_module(module), attribute)
