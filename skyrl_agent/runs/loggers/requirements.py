"""What the loggers lack on this machine, found without importing a client or asking a service."""

import configparser
import netrc
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from skyrl_agent.extras import how_to_install, install_command

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def logger_problems(names: Sequence[str]) -> list[str]:
    problems = []
    for name in names:
        if not _is_installed(name):
            problems.append(f"this needs {name}. {how_to_install(name)}.")
        elif name != "tensorboard" and (problem := _wandb_problem() if name == "wandb" else _mlflow_problem()):
            problems.append(problem)
    return [f"trainer.logger: {problem}" for problem in problems]


def _is_installed(package: str) -> bool:
    spec = find_spec(package)
    return bool(spec and spec.origin)  # a folder of logs by that name is found too


def _wandb_problem() -> str | None:
    if _wandb_setting("mode") in ("offline", "dryrun", "disabled"):
        return None
    if _wandb_setting("api_key") or _wandb_setting("identity_token_file"):
        return None
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        host = urlsplit(_wandb_setting("base_url") or "https://api.wandb.ai").netloc
        if netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser()).authenticators(host):
            return None
    return "wandb has no API key. Set WANDB_API_KEY, or run `wandb login`, or set WANDB_MODE=offline."


def _wandb_setting(name: str) -> str | None:
    """From its variable, or the files that `wandb login` and `wandb offline` write."""
    files = configparser.ConfigParser(interpolation=None)
    shared, here = os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", os.environ.get("WANDB_DIR", "")
    with suppress(configparser.Error, ValueError):
        files.read([Path(shared, "settings").expanduser(), *(Path(here, f, "settings") for f in ("wandb", ".wandb"))])
    return os.environ.get(f"WANDB_{name.upper()}") or files.get("default", name, fallback=None)


def _mlflow_problem() -> str | None:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    scheme = uri.partition(":")[0].partition("+")[0]
    if scheme in _DATABASES and not (_is_installed("sqlalchemy") and _is_installed("alembic")):
        return (
            "mlflow needs more packages for the database in MLFLOW_TRACKING_URI. "
            f"Run `{install_command('sqlalchemy alembic')}`, or give a server's address."
        )
    if scheme == "databricks":
        profiles = Path(os.environ.get("DATABRICKS_CONFIG_FILE") or "~/.databrickscfg").expanduser()
        if not ({"DATABRICKS_HOST", "DATABRICKS_RUNTIME_VERSION"} & set(os.environ) or profiles.is_file()):
            return "mlflow has no Databricks credentials. Set DATABRICKS_HOST and DATABRICKS_TOKEN."
    lacks_password = os.environ.get("MLFLOW_TRACKING_USERNAME") and not os.environ.get("MLFLOW_TRACKING_PASSWORD")
    if lacks_password and not Path("~/.mlflow/credentials").expanduser().is_file():
        return "mlflow has MLFLOW_TRACKING_USERNAME and no password. Set MLFLOW_TRACKING_PASSWORD."
    return None
