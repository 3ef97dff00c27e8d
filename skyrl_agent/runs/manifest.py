"""The small JSON file that says what a run folder or a checkpoint is, and in which format; and its config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from skyrl_agent.errors import UserError
from skyrl_agent.runs.atomic import write_text

FORMAT_VERSION = 1
"""Of the run folder with its metrics, of episode files, and of checkpoints. docs/run-folder.md describes it."""

MODEL_KEY = "trainer.policy.model.path"
"""Names the model in a config, and in the identity of a run or a checkpoint."""


def write_manifest(path: Path, contents: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **contents}, indent=2) + "\n")


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: cannot be read ({error}). Restore it, or move its folder away.") from error
    check_version(path, version)
    return manifest


def read_config(run_dir: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((run_dir / "config.yaml").read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{run_dir / 'config.yaml'}: cannot be read ({error}). Restore it.") from None


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{path}: is in format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
