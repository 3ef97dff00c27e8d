"""Writes and reads sharded checkpoints, which load at any number of ranks, and writes exports for transformers."""

import copy
import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from skyrl_agent.errors import RunError, UserError
from skyrl_agent.models.loading import copy_processor
from skyrl_agent.training.backends.pytorch.model import TorchModel
from skyrl_agent.training.backends.pytorch.sharding import Mesh

_OLDER_TOWERS = ("vision_tower", "multi_modal_projector")


def save_checkpoint(model: TorchModel, folder: Path) -> None:
    """Writes the trainable weights and the optimizer's state."""
    with _explained(RunError, f"{folder}: the checkpoint cannot be written", "Make room, and run the same command."):
        dcp.save(_state(model), checkpoint_id=folder)  # type: ignore[attr-defined]


def load_checkpoint(model: TorchModel, folder: Path, *, weights_only: bool = False) -> bool:
    """Reads what `save_checkpoint` wrote. Returns False, having read nothing, for a critic that it does not hold."""
    prefix = _key_prefix(model)
    with _explained(UserError, f"{folder}: cannot be loaded", "Move it away to use the one before."):
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
        names = {key.removeprefix(f"{prefix}weights/") for key in stored if key.startswith(f"{prefix}weights/")}
        if model.has_value_head and not names:
            return False
        # An older checkpoint may hold a vision tower, or name a multimodal model's decoder as if it stood alone.
        names = {name for name in names if not any(f"{part}." in name for part in _OLDER_TOWERS)}
        as_stored = {name: name if name in names else name.replace("language_model.", "") for name in model.trainable}
        if names != set(as_stored.values()):
            setting = "trainer.critic.model.path" if model.has_value_head else "trainer.policy.model.lora"
            raise ValueError(f"it trains other weights than this config does; check {setting}")
        model.optimizer.state.clear()
        for name, parameter in model.trainable.items():
            if f"{prefix}step/{as_stored[name]}" in stored and not weights_only:  # AdamW has none before an update
                moments = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
                model.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        dcp.load(_state(model, as_stored), checkpoint_id=folder)  # type: ignore[attr-defined]
    return True


def export_model(model: TorchModel, folder: Path, mesh: Mesh, *, in_float32: bool) -> None:
    """Writes the whole model for `from_pretrained`, in float32 or in the type that it was loaded in."""
    mesh.stream(model.file_weights(torch.float32, for_server=False) if in_float32 else _as_loaded(model)).write(folder)
    if mesh.rank == 0:
        description = copy.deepcopy(model.root.config)
        description.dtype = torch.float32 if in_float32 else model.loaded_dtype
        description.architectures = description.architectures or [type(model.root).__name__]
        description.save_pretrained(folder)
        # Not `save_pretrained`, which refuses some settings that published models have.
        model.root.generation_config.to_json_file(folder / "generation_config.json")
        copy_processor(description, folder)


def _as_loaded(model: TorchModel) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.weights(merged=True):
        dtype = tensor.dtype if name in model.buffer_names else model.loaded_dtypes.get(name, model.loaded_dtype)
        # A run in bfloat16 has sampled from, and evaluated, exactly the nearest values. Adapters were served apart.
        is_as_served = model.info.bf16 and dtype == torch.bfloat16 and not model.adapters
        stored = tensor.to(dtype) if is_as_served else _round_stochastically(tensor, dtype, name)
        yield from revert_weight_conversion(model.root, {name: stored}).items()


def _round_stochastically(tensor: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """Rounds to a narrower type so that each weight is right on average.

    Most of a short run's update is less than half a step of bfloat16, and rounding to the nearest would undo it.
    """
    nearest = tensor.to(dtype)
    if dtype.itemsize >= tensor.dtype.itemsize:
        return nearest
    error = tensor - nearest
    other = torch.nextafter(nearest, torch.where(error > 0, math.inf, -math.inf).to(dtype))
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(seed.encode()))
    uniform = torch.rand(tensor.shape, generator=generator, device=tensor.device)
    return torch.where(uniform < error / (other - nearest), other, nearest)


def _key_prefix(model: TorchModel) -> str:
    return "critic/" if model.has_value_head else ""


def _state(model: TorchModel, as_stored: dict[str, str] | None = None) -> dict[str, Any]:
    return {
        f"{_key_prefix(model)}{kind}/{as_stored[name] if as_stored else name}": tensor
        for name, parameter in model.trainable.items()
        for kind, tensor in {"weights": parameter.detach(), **model.optimizer.state.get(parameter, {})}.items()
    }


@contextmanager
def _explained(kind: type[Exception], what: str, fix: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one rank is meant
            yield
    except (dcp.CheckpointException, Exception) as error:  # type: ignore[attr-defined]
        cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
        raise kind(f"{what} ({str(cause).partition(chr(10))[0]}). {fix}") from error
