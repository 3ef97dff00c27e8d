import itertools
import os
import re
import shutil
import subprocess
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import pytest
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from skyrl_agent.integrations.harbor.sandboxes.local.environment import LocalSandbox
from tests.conftest import no_look_ups_of_mirrors  # noqa: F401 - for the runs that read no conftest above this one

# Importing Terminus imports litellm, which would otherwise fetch its price list.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", HARBOR_TELEMETRY="0")

DOCKERFILE = "FROM debian:bookworm-slim\nWORKDIR /app\nENV GREETING=hello\nRUN echo built > built.txt\n"


class Sandboxes:
    """Makes sandboxes for one test."""

    def __init__(self, folder: Path, cache_dir: Path, overlay: bool) -> None:
        self.cache_dir, self.overlay = cache_dir, overlay
        self.made: list[LocalSandbox] = []
        self._folders = (folder / f"task-{number}" for number in itertools.count())

    def new(
        self,
        dockerfile: str | None = DOCKERFILE,
        files: dict[str, str] | None = None,
        task: dict[str, Any] | None = None,
        **options: Any,
    ) -> LocalSandbox:
        folder = next(self._folders)
        (folder / "environment").mkdir(parents=True)
        for name, text in {**(files or {}), **({"Dockerfile": dockerfile} if dockerfile else {})}.items():
            (folder / "environment" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "environment" / name).write_text(text)
        sandbox = LocalSandbox(
            environment_dir=folder / "environment",
            environment_name=folder.name,
            session_id=folder.name,
            trial_paths=TrialPaths(folder / "trial"),
            task_env_config=EnvironmentConfig(**task or {}),
            **{"stand_ins": {"*": "host"}, "cache_dir": self.cache_dir, "overlay": self.overlay, **options},
        )
        self.made.append(sandbox)
        return sandbox

    async def start(self, *args: Any, **kwargs: Any) -> LocalSandbox:
        sandbox = self.new(*args, **kwargs)
        await sandbox.start(force_build=False)
        return sandbox

    def leftovers(self) -> list[Path]:
        return list((self.cache_dir / "sandboxes/scratch").glob("*"))


@pytest.fixture(scope="session")
def sandbox_cache(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("cache, with:odd name")


# Only the making of the root differs, and the tests of that ask for both forms.
@pytest.fixture(params=["overlay", pytest.param("copy", marks=pytest.mark.long)])
async def sandboxes(request: pytest.FixtureRequest, tmp_path: Path, sandbox_cache: Path) -> AsyncIterator[Sandboxes]:
    sandboxes = Sandboxes(tmp_path, sandbox_cache, request.param == "overlay")
    yield sandboxes
    for sandbox in sandboxes.made:
        await sandbox.stop(delete=True)
    assert sandboxes.leftovers() == []


@pytest.fixture
async def sandbox(sandboxes: Sandboxes) -> LocalSandbox:
    return await sandboxes.start()


@pytest.fixture(scope="session")
def small_root(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A root folder with a few of the host's programs, copied."""
    root = tmp_path_factory.mktemp("root")
    (root / "bin").mkdir()
    for name in ("bash", "cat", "rm", "stat", "id", "sleep", "mkdir", "chown", "chmod", "cp"):
        source = shutil.which(name)
        assert source
        shutil.copy(source, root / "bin" / name)
        for library in re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", source], text=True)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    (root / "bin/sh").symlink_to("/bin/bash")
    (root / "origin").write_text("small root\n")
    return root


@pytest.fixture(scope="session")
def inside_only() -> str:
    """A prefix for destructive commands: the shell exits unless its mounts and processes are a sandbox's."""
    own = {kind: Path("/proc/self/ns", kind).stat().st_ino for kind in ("mnt", "pid")}
    checks = [f'[ "$(stat -Lc %i /proc/self/ns/{kind})" -ne {number} ]' for kind, number in own.items()]
    return " && ".join([*checks, f"[ ! -e '{__file__}' ]", '[ "$(</proc/1/comm)" = cat ]']) + " || exit 99; "


@pytest.fixture(scope="session")
def running() -> Callable[[str], bool]:
    """Whether any process on the host has this text in its command line."""

    def running(text: str) -> bool:
        for path in Path("/proc").glob("[0-9]*"):
            try:
                if os.fsencode(text) in (path / "cmdline").read_bytes():
                    return True
            except OSError:
                continue
        return False

    return running
