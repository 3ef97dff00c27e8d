"""Streams a model's weights a tensor at a time, and writes and reads them as safetensors files."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from skyrl_agent.errors import RunError

type Weights = Iterable[tuple[str, Tensor]]

_SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class AdapterShape:
    """Describes a LoRA adapter, which adds `x @ A.T @ B.T` to the output of each of `layers`.

    Its tensors are named `{layer}.lora_A.weight` and `{layer}.lora_B.weight`. B includes the factor `alpha / rank`.
    """

    rank: int
    layers: tuple[str, ...]
    """Linear layers, by their names in a loaded model."""


@dataclass(frozen=True)
class WeightStream:
    """Gives one of the trainer's processes a model's whole tensors.

    Every process gets the same ones, and must read them all, since gathering each takes every process. `rank` and
    `world_size` let them divide the work of sending, and say nothing of how the model or a batch is divided.
    """

    tensors: Weights
    device: torch.device
    rank: int = 0
    world_size: int = 1

    def write(self, folder: Path) -> None:
        """Writes the tensors a few at a time, so that no process holds them all. Only the first process writes."""
        if self.rank > 0:
            for _ in self.tensors:
                pass
            return
        folder.mkdir(parents=True, exist_ok=True)
        files: dict[str, str] = {}
        total = 0
        for number, shard in enumerate(_shards(self.tensors), 1):
            name = f"model-{number:05d}.safetensors"
            try:
                save_file(shard, folder / name, metadata={"format": "pt"})
            except SafetensorError as error:  # its word for a full disk too
                raise RunError(
                    f"{folder / name}: cannot be written ({error}). Make room, and run the same command."
                ) from None
            files |= dict.fromkeys(shard, name)
            total += sum(tensor.nbytes for tensor in shard.values())
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def read_safetensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _shards(weights: Weights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        # A copy, since safetensors refuses tensors that share memory, as tied weights and slices of experts do.
        shard[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
