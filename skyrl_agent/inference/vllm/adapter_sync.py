"""Sends the trainer's LoRA adapter to vLLM servers, which apply it beside the base model, and checks that it arrived.

    pause ─► unlabel ─► load the adapter ─► check ─► label ─► resume ─► open to requests

A server gets the base model as in any other sync, but only at the start and after a restart. Each adapter replaces the
last in place, under one name. So a request that was on its way during a sync meets the new one, as its label says.
"""

import asyncio
import json
import secrets
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, override

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from skyrl_agent.errors import RunError, UserError
from skyrl_agent.inference.vllm.engine import each
from skyrl_agent.inference.vllm.hosts import SERVE, adapter_arguments
from skyrl_agent.inference.vllm.server import LOAD_ADAPTER, ServerCallError, VllmServer
from skyrl_agent.inference.vllm.weight_checks import Digests
from skyrl_agent.inference.vllm.weight_sync import Check, ServerSync
from skyrl_agent.models.weights import AdapterShape, WeightStream

ADAPTER_NAME = "skyrl-agent-adapter"
_TENSORS = "adapter_model.safetensors"


class AdapterSync(ServerSync):
    """Implements `WeightSync` under LoRA. The latest adapter stays in `folder`, where vLLM may read it again."""

    _SLEEP = "/sleep?level=1"  # keeps the base model, in host memory

    def __init__(self, *arguments: Any, dtype: torch.dtype, folder: Path, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._dtype = dtype
        self._folder = folder
        self._paths: dict[int | None, Path] = {}

    @override
    async def _deliver(self, servers: Sequence[VllmServer], version: int | None, check: Check) -> None:
        await self._write(version)
        have_base: list[VllmServer] = []

        async def replace(server: VllmServer, version: int, current: str) -> None:
            if server.is_up and (await server.get("/weight_info"))["weight_version"] == current:
                await self._pause(server)
                await self._load(server, version)
                if self.takes_turns:
                    await server.post("/wake_up?tags=kv_cache")
                await self._resume(server, version)
                have_base.append(server)

        # Only this run's label shows that a server still holds the base model that was checked.
        if version is not None and self._pool.version is not None:
            await each(servers, partial(replace, version=version, current=self._pool.label(self._pool.version)))
        await super()._deliver([server for server in servers if server not in have_base], version, check)

    @override
    async def _finish(self, version: int | None, sent: Digests, check: Check, server: VllmServer) -> None:
        await self._load(server, version)  # after the base model, whose reload may drop it
        await super()._finish(version, sent, check, server)

    async def _write(self, version: int | None) -> None:
        if version in self._paths:
            return
        assert self._source.adapter
        path = self._folder / secrets.token_hex(4)  # a network file system may have cached any name used before
        write = partial(_write_adapter, self._source.adapter, path)
        await self._source.weights(write, file_dtype=self._dtype, perturbed=version is None, adapter=True)
        # The one before stays, since its requests are still running.
        self._paths = dict([*self._paths.items(), (version, path)][-2:])
        for stale in {*self._folder.iterdir()} - {*self._paths.values()}:
            await asyncio.to_thread(shutil.rmtree, stale, ignore_errors=True)

    async def _load(self, server: VllmServer, version: int | None) -> None:
        path = self._paths[version]
        try:
            loading = {"lora_name": ADAPTER_NAME, "lora_path": str(path), "load_inplace": True}
            await server.post(LOAD_ADAPTER, loading)
            workers = await _call_workers(server, "count_adapter_vectors", path=str(path / _TENSORS))
        except ServerCallError as error:
            raise RunError(
                f"{error}\nIt must see {self._folder} as the trainer does, and take an adapter in each layer that "
                "trainer.policy.model.lora.target_modules names."
            ) from None
        server.model = {"model": ADAPTER_NAME}
        held = sum((Counter({name: found for name, (found, _) in counts.items()}) for counts in workers), Counter())
        if wrong := [name for name, (_, size) in workers[0].items() if held[name] < size]:
            sent = "a test adapter" if version is None else f"the adapter of step {version}"
            raise RunError(
                f"{server.name} is stale: it accepted {sent}, but {len(wrong)} of its {len(workers[0])} matrices "
                f"differ from the trainer's, such as {wrong[0]}. "
                "The run has stopped, so as not to train on samples from other weights."
            )


async def check_takes_adapter(server: VllmServer, adapter: AdapterShape) -> None:
    """Raise UserError unless a remote server was started to serve such an adapter."""
    try:
        rank = (await _call_workers(server, "adapter_limits"))[0]["rank"]
    except ServerCallError:
        rank = 0
    if rank < adapter.rank:
        raise UserError(
            f"generator.inference_engine.remote_urls: {server.url} takes no LoRA adapter of rank {adapter.rank}. Start "
            f"it with `VLLM_SERVER_DEV_MODE=1 python {SERVE} --model MODEL {shlex.join(adapter_arguments(adapter))}`."
        )


async def _call_workers(server: VllmServer, method: str, **arguments: str) -> list[Any]:
    return list((await server.post("/collective_rpc", {"method": method, "kwargs": arguments}))["results"])


def _write_adapter(shape: AdapterShape, path: Path, stream: WeightStream) -> None:
    """Write the adapter as peft would. Its alpha equals its rank, since B holds the scale already."""
    tensors = {f"base_model.model.{name}": tensor.cpu().contiguous() for name, tensor in stream.tensors}
    if stream.rank > 0:
        return
    settings = {"peft_type": "LORA", "r": shape.rank, "lora_alpha": shape.rank, "target_modules": shape.layers}
    try:
        path.mkdir(parents=True)
        save_file(tensors, path / _TENSORS)
        (path / "adapter_config.json").write_text(json.dumps(settings))
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write the adapter for the engines to {path}: {error}") from None
