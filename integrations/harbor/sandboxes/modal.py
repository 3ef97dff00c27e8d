"""Harbor's Modal environment, made safe for hundreds of episodes at once."""

import asyncio
import math
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, override
from weakref import WeakKeyDictionary

import modal
from harbor.environments.base import ExecResult
from harbor.environments.definition import should_use_prebuilt_docker_image
from harbor.environments.modal import ModalEnvironment
from harbor.models.task.config import NetworkPolicy
from modal.exception import ImageBuildError, InternalError, InvalidError, NotFoundError

from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.patches import ModalPatches
from skyrl_agent.integrations.harbor.sandboxes import cloud
from skyrl_agent.integrations.harbor.sandboxes.cloud import CloudSandbox
from skyrl_agent.sandboxes.build_context import content_key
from skyrl_agent.sandboxes.cloud import FaultKind, SingleFlight, Termination
from skyrl_agent.sandboxes.commands import change_folder, refuse_invalid
from skyrl_agent.sandboxes.modal import MODAL, ModalCommand, configure_sdk, tags_of, termination_of

_TOKEN_TAG = "skyrl-agent.request"
_LONGEST_LIFE = 24 * 3600  # Modal's

# Between processes, Modal's own cache has each definition built once.
_images = WeakKeyDictionary[asyncio.AbstractEventLoop, SingleFlight[modal.Image]]()


class ModalSandbox(CloudSandbox[modal.Sandbox], ModalPatches, ModalEnvironment):
    """Runs a task at Modal. It takes Harbor's keyword arguments, and implements `ReportsLoss` and `BuildsAhead`."""

    provider = MODAL

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        configure_sdk()
        super().__init__(*args, **kwargs)
        if "sandbox_timeout_secs" not in kwargs:
            self._sandbox_timeout = min(math.ceil(self._lifetime(includes_build=self._compose_mode)), _LONGEST_LIFE)
        self._force_build = False

    @property
    @override
    def sandbox_id(self) -> str:
        return self._running().object_id

    async def build_image(self) -> None:
        """Build the task's image. A Compose task builds inside each sandbox."""

        async def build() -> None:
            await self._built_image(await modal.App.lookup.aio(self._app_name, create_if_missing=True))

        if not self._compose_mode:
            await self._session.admit(build, needs_room=False)

    @override
    async def start(self, force_build: bool) -> None:
        self._force_build = force_build
        await super().start(force_build)

    async def _built_image(self, app: modal.App) -> modal.Image:
        name, folder = self.task_env_config.docker_image, self.environment_dir
        if name and should_use_prebuilt_docker_image(folder, docker_image=name, force_build=self._force_build):
            secret = modal.Secret.from_name(self._registry_secret) if self._registry_secret else None
            pull = modal.Image.from_aws_ecr if ".dkr.ecr." in name else modal.Image.from_registry
            key, image = name, pull(name, secret=secret)
        else:
            key = await asyncio.to_thread(content_key, self.environment_dir)
            image = modal.Image.from_dockerfile(self._environment_definition_path, context_dir=folder)
        try:
            return await _images.setdefault(asyncio.get_running_loop(), SingleFlight()).get(
                key, lambda: image.build.aio(app)
            )
        except ImageBuildError as error:
            raise UserError(f"{folder}: Modal could not build its image: {error}") from None

    @override
    def own_labels(self) -> dict[str, str]:
        return tags_of(self._lease.owner) | {_TOKEN_TAG: self._token}

    @override
    async def create(self, request: Callable[[], Awaitable[modal.Sandbox]]) -> modal.Sandbox:
        if self._app and not self._compose_mode:
            self._image = await self._built_image(self._app)
        sandbox = await self._create(request)
        if not self._compose_mode and not self.task_env_config.workdir and "$" in (self._workdir or "$"):
            # Harbor knows only a WORKDIR that the Dockerfile spells out.
            self._workdir = ((await self.run_command("pwd")).stdout or "").removesuffix("\n") or None
        return sandbox

    @override
    def _was_rejected(self, error: BaseException) -> bool:
        fault = MODAL.diagnose(error)
        return fault.kind is not FaultKind.DOWN if fault else isinstance(error, InvalidError)

    @override
    async def _find(self) -> modal.Sandbox | None:
        assert self._app
        found = [each async for each in modal.Sandbox.list.aio(app_id=self._app.app_id, tags={_TOKEN_TAG: self._token})]
        return found[0] if found else None

    @override
    async def _remove(self, sandbox: modal.Sandbox) -> None:
        with suppress(NotFoundError):
            await sandbox.terminate.aio()
        with suppress(modal.exception.Error):  # its name and its share of the quota are free only once it has ended
            await sandbox.wait.aio(raise_on_termination=False)
        await sandbox.detach.aio()

    @override
    async def _check_status(self, is_silent: bool) -> Termination | None:
        termination = await termination_of(self._running())
        if is_silent and not termination:
            # The command router runs outside the sandbox. Only if it answers can the sandbox be to blame.
            with suppress(InternalError, InvalidError, NotFoundError):
                await self._running().exec.aio("sh", "-c", ":", workdir="/")
        return termination

    @override
    async def run_command(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        shell: str = "bash",
        login: bool = False,
    ) -> ExecResult:
        if refusal := refuse_invalid(command):
            return ExecResult(**vars(refusal))
        entering = change_folder(cwd, is_default=cwd == (self.task_env_config.workdir or self._workdir)) if cwd else ""
        launcher = f'{entering}exec "$0" {"-lc" if login else "-c"}'
        process = ModalCommand(self._session, self._running(), timeout_sec)
        result = await process.run(shell, launcher, command, "/" if cwd else None, self.command_env(env))
        return ExecResult(**vars(result))

    @override
    async def send_file(self, source_path: Path | str, target_path: str) -> None:
        await self._request(lambda sandbox: sandbox.filesystem.copy_from_local.aio(source_path, target_path))

    @override
    async def fetch_file(self, source_path: str, target_path: Path | str) -> None:
        await self._request(partial(_download, source=source_path, target=Path(target_path)))
        await cloud.check_download(source_path, target_path)

    @override
    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._session.call(partial(super()._apply_network_policy, network_policy))


async def _download(sandbox: modal.Sandbox, source: str, target: Path) -> None:
    """Fetch a file of bounded size. The SDK would let an agent fill this machine's disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        folder = Path(name)
        copying = asyncio.create_task(sandbox.filesystem.copy_to_local.aio(source, folder / "file"))
        try:
            while not copying.done():
                await asyncio.wait([copying], timeout=0.1)
                with suppress(FileNotFoundError):  # the SDK renames the file when it is whole
                    if sum(path.stat().st_size for path in folder.iterdir()) > cloud.MAX_DOWNLOAD:
                        raise OSError(f"{source} in the sandbox holds too much to download")
            copying.result()
        finally:
            copying.cancel()
            await asyncio.gather(copying, return_exceptions=True)
        (folder / "file").replace(target)
