"""Building a Dockerfile: its steps run in one sandbox, whose writable layer becomes the image's top layer."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from skyrl_agent.integrations.harbor.sandboxes.local.bases import base_image
from skyrl_agent.integrations.harbor.sandboxes.local.cache import Cache, digest
from skyrl_agent.integrations.harbor.sandboxes.local.context import Context
from skyrl_agent.integrations.harbor.sandboxes.local.dockerfile import Dockerfile, Instruction, read_dockerfile
from skyrl_agent.integrations.harbor.sandboxes.local.jail import Jail
from skyrl_agent.integrations.harbor.sandboxes.local.mounts import Image, Layering
from skyrl_agent.integrations.harbor.sandboxes.local.namespaces import Plan
from skyrl_agent.integrations.harbor.sandboxes.local.words import assignments, expand, split
from skyrl_agent.integrations.harbor.sandboxes.options import OPTIONS_KEY
from skyrl_agent.threads import in_thread


async def built_image(
    environment_dir: Path,
    stand_ins: Mapping[str, str],
    cache: Cache,
    layering: Layering,
    private: Sequence[Path],
    has_network: bool,
) -> Image:
    def read() -> tuple[Dockerfile, Context, str]:
        context = Context(environment_dir)
        return read_dockerfile(environment_dir / "Dockerfile"), context, context.digest()

    dockerfile, context, content = await in_thread(read)
    base = await base_image(dockerfile.base, stand_ins, cache, layering)
    if not dockerfile.steps:
        return base

    async def fill(layer: Path) -> None:
        jail = Jail(Plan(cache, layering, base, "build", private, has_network=has_network))
        build = _Build(jail, base, context, dockerfile.global_args)
        try:
            await jail.start()
            for step in dockerfile.steps:
                await build.apply(step)
            await jail.stop(keep_layer_in=layer)
        finally:
            await jail.stop()
        (layer / "config.json").write_text(json.dumps({"env": build.env, "workdir": build.workdir}))

    # The steps count apart from the context, since .dockerignore may leave the Dockerfile out of it.
    steps = [(step.name, step.flags, step.text) for step in dockerfile.steps]
    key = digest("build", base.layers[0].name, layering.name, dockerfile.global_args, steps, content, has_network)
    layer = await cache.image_folder(key, fill)
    return replace(base, layers=(layer, *base.layers), **json.loads((layer / "config.json").read_text()))


class _Build:
    def __init__(self, jail: Jail, base: Image, context: Context, global_args: Mapping[str, str]) -> None:
        self.env, self.workdir = dict(base.env), base.workdir
        self._jail, self._context, self._global_args = jail, context, global_args
        self._args: dict[str, str] = {}
        self._shell = ["/bin/sh", "-c"]

    async def apply(self, step: Instruction) -> None:
        try:
            await self._apply(step, {**self._args, **self.env})
        except ValueError as error:
            raise step.error(f"{error}.") from None
        except OSError as error:
            raise step.error(f"{error}. Correct the path, or the steps that make it.") from None

    async def _apply(self, step: Instruction, variables: dict[str, str]) -> None:
        match step.name:
            case "ARG":
                for name, default in assignments(step.text, variables).items():
                    if (value := self._global_args.get(name) if default is None else default) is not None:
                        self._args[name] = value
            case "ENV" if "=" in split(step.text)[0]:
                for name, value in assignments(step.text, variables).items():
                    if value is None:
                        raise ValueError(f"{name} has no value; put quotes around a value with spaces")
                    self.env[name] = value
            case "ENV":
                name, text = step.text.split(maxsplit=1)
                self.env[name] = expand(text, variables)
            case "WORKDIR":
                self.workdir = posixpath.normpath(posixpath.join(self.workdir, expand(step.text, variables)))
                await self._jail.with_files(lambda root: root.make_dir(self.workdir))
            case "SHELL":
                self._shell = step.json_form() or self._shell
            case "COPY":
                *sources, last = (expand(word, variables) for word in step.json_form() or split(step.text))
                target = posixpath.join(self.workdir, f"{last}/" if posixpath.basename(last) == "." else last)
                mode = int(step.flags["chmod"], 8) if "chmod" in step.flags else None
                await self._jail.with_files(lambda root: self._context.copy(sources, root, target, mode))
            case "RUN":
                await self._run(step, {"HOME": "/root", **variables})

    async def _run(self, step: Instruction, env: Mapping[str, str]) -> None:
        await self._jail.with_files(lambda root: root.make_dir(self.workdir))  # an image need not hold its WORKDIR
        finished = await self._jail.run(step.json_form() or [*self._shell, step.text], self.workdir, env)
        if finished.code:
            lines = [line for text in (finished.stdout, finished.stderr) for line in text.splitlines()[-10:]]
            advice = "Correct the step"
            if not self._jail.spaces.plan.has_network:
                advice += f"; if it needs the network, set {OPTIONS_KEY}.build_network=true"
            raise step.error(f"exited with {finished.code}. {advice}.\n" + "\n".join(lines)[-2000:])
        await self._jail.run(["/bin/sh", "-c", "kill -9 -1"], "/", {})  # as in Docker, no process outlives its step
