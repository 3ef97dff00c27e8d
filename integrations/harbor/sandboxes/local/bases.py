"""Base images: from a stand-in where the config names one, and otherwise from Docker or Podman."""

import asyncio
import contextlib
import json
import shutil
import tarfile
import uuid
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.sandboxes.local.cache import Cache, digest
from skyrl_agent.integrations.harbor.sandboxes.local.dockerfile import is_root
from skyrl_agent.integrations.harbor.sandboxes.local.files import Root
from skyrl_agent.integrations.harbor.sandboxes.local.host import host_image
from skyrl_agent.integrations.harbor.sandboxes.local.mounts import Image, Layering
from skyrl_agent.integrations.harbor.sandboxes.local.programs import SYSTEM_PATH, USE_DOCKER
from skyrl_agent.integrations.harbor.sandboxes.options import OPTIONS_KEY
from skyrl_agent.locations import expanded
from skyrl_agent.threads import in_thread

_KERNEL_FOLDERS = ("dev", "proc", "sys")
_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")

# Each source is looked at once in a process: a run keeps the image that it began with.
_resolved: dict[tuple[Path, Layering, str, bool], Image] = {}


class _EngineError(Exception):
    pass


async def base_image(name: str, stand_ins: Mapping[str, str], cache: Cache, layering: Layering) -> Image:
    stand_in = stand_ins.get(name, stand_ins.get("*"))
    key = (cache.path, layering, stand_in or name, stand_in is None)
    if key not in _resolved or not _resolved[key].layers[0].exists():
        async with cache.locked(digest("source", stand_in or name)):
            if key not in _resolved or not _resolved[key].layers[0].exists():
                _resolved[key] = await _resolve(name, stand_in, cache, layering)
    return _resolved[key]


async def _resolve(name: str, stand_in: str | None, cache: Cache, layering: Layering) -> Image:
    if stand_in == "host":
        return await host_image(cache, layering)
    # The spelling decides, so that a folder that happens to be called `ubuntu` is never taken for the image.
    if stand_in and (stand_in.startswith(("/", ".", "~")) or stand_in.endswith(_TAR_SUFFIXES)):
        try:
            return await _from_path(expanded(stand_in).resolve(), cache)
        except (OSError, tarfile.TarError, EOFError) as error:
            cause = "it is not a whole tar file" if not isinstance(error, OSError) else str(error)
            raise UserError(
                f"{OPTIONS_KEY}.stand_ins: cannot use {stand_in} for {name}: {cause}. "
                "Give a root folder, or a tar of one such as `docker export` writes."
            ) from None
    failures = []
    for engine in ("docker", "podman"):
        try:
            return await _from_engine(engine, stand_in or name, cache)
        except _EngineError as error:
            failures.append(f"{engine}: {error}")
    raise UserError(
        f"Cannot get the image {stand_in or name} ({'; '.join(failures)}). Make it available to Docker or Podman, or "
        f'name a stand-in: {OPTIONS_KEY}.stand_ins={{"{name}": host}} uses this machine\'s system folders, and the '
        "path of a root folder or tar works in place of `host`."
    )


async def _from_path(source: Path, cache: Cache) -> Image:
    if source.is_dir() and (cache.path.is_relative_to(source) or not (source / "bin").exists(follow_symlinks=False)):
        raise OSError("it has no bin folder, or holds the cache (for this machine's own root, write `host`)")
    key = digest("path", str(source), await in_thread(_versions, source))
    return Image((await cache.image_folder(key, lambda layer: in_thread(_unpack, source, layer)),))


def _versions(source: Path) -> list[tuple[str, int, int]]:
    paths = [source]
    for folder, folders, files in source.walk():
        if folder == source:
            folders[:] = [name for name in folders if name not in _KERNEL_FOLDERS]
        paths += [folder / name for name in (*folders, *files)]
    return sorted((str(path), (info := path.lstat()).st_size, info.st_ctime_ns) for path in paths)


def _unpack(source: Path, layer: Path) -> None:
    """Copy a root folder or tar. The copy belongs to the user, which makes all of it writable in a sandbox."""

    def wanted(path: PurePosixPath) -> bool:
        return len(path.parts) > 1 and path.parts[1] not in _KERNEL_FOLDERS

    (layer / "root").mkdir()
    with contextlib.closing(Root(layer / "root")) as root:
        if source.is_dir():
            root.put_tree(source, "/", lambda path: wanted(PurePosixPath("/", path.relative_to(source))))
        else:
            root.put_tar(source, wanted)
        if not root.is_dir("/bin"):
            raise OSError("it has no bin folder")
        root.make_dir("/tmp", 0o1777)


async def _from_engine(engine: str, name: str, cache: Cache) -> Image:
    if shutil.which(engine) is None:
        raise _EngineError("not installed")
    try:
        inspected = await _call(engine, "image", "inspect", "--", name)
    except _EngineError:
        await _call(engine, "pull", "--", name)
        inspected = await _call(engine, "image", "inspect", "--", name)
    description: dict[str, Any] = json.loads(inspected)[0]
    config = description.get("Config") or {}
    if not is_root(config.get("User") or "root"):
        raise UserError(
            f"The image {name} runs as {config['User']}, but the local sandbox has only root: {USE_DOCKER}."
        )

    async def export(layer: Path) -> None:
        container, archive = f"skyrl-agent-export-{uuid.uuid4().hex}", layer / "export.tar"
        try:
            await _call(engine, "create", "--name", container, description["Id"], "true")
            await _call(engine, "export", "--output", str(archive), container)
        finally:
            with contextlib.suppress(_EngineError):
                await _call(engine, "rm", "--volumes", container)
        try:
            await in_thread(_unpack, archive, layer)
        except (OSError, tarfile.TarError) as error:
            raise _EngineError(f"cannot unpack it: {error}") from None
        archive.unlink()

    layer = await cache.image_folder(digest("engine", description["Id"].removeprefix("sha256:")), export)
    env = {key: value for key, _, value in (entry.partition("=") for entry in config.get("Env") or [])}
    return Image((layer,), env={"PATH": SYSTEM_PATH, **env}, workdir=config.get("WorkingDir") or "/")


async def _call(*argv: str) -> bytes:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    try:
        stdout, stderr = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise _EngineError((stderr.decode(errors="replace").strip().splitlines() or [f"`{argv[1]}` failed"])[-1])
    return stdout
