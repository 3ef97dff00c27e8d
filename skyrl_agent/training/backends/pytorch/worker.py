"""Runs one rank of the PyTorch backend: holds its part of every model, and makes the passes over its share of a batch.

In a process group every method is collective, so all ranks must call it together.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyrl_agent.models.loading import default_device, load_model
from skyrl_agent.models.weights import WeightStream
from skyrl_agent.training.backend import (
    CRITIC,
    PERTURBED,
    POLICY,
    REFERENCE,
    TEACHER,
    AdamSettings,
    ForwardBackwardResult,
    Loss,
    ModelInfo,
)
from skyrl_agent.training.backends.pytorch.attention import PrefixStates
from skyrl_agent.training.backends.pytorch.checkpoint import export_model, load_checkpoint, save_checkpoint
from skyrl_agent.training.backends.pytorch.model import TorchModel
from skyrl_agent.training.backends.pytorch.sharding import Mesh
from skyrl_agent.training.config import UpdateConfig
from skyrl_agent.training.packing import Pack, Packer, TokenSequence

_CPU = torch.device("cpu")

# Every rank must make as many passes as the others. One that has run out of packs passes over this.
(_PADDING,) = Packer(token_budget=1).pack([TokenSequence([0, 0], [1])]).packs


@dataclass(frozen=True)
class RankInfo:
    data_rank: int
    """Its data-parallel group."""
    models: dict[str, ModelInfo]


@dataclass(frozen=True)
class MicroBatch:
    """Holds one pack, and its part of the loss if it is to be trained on."""

    pack: Pack
    loss: Loss | None = None


class TorchWorker:
    """Takes over transformers `models`, by their ids. In a process group it shards them."""

    def __init__(self, models: Mapping[str, Any], config: UpdateConfig, device: torch.device | None = None) -> None:
        self.device: torch.device = device or models[POLICY].device
        self.cancelled = threading.Event()
        self._config = config
        self.mesh = Mesh(self.device)
        self.models = {
            name: TorchModel(
                model,
                config,
                self.mesh,
                fsdp=(config.critic if name == CRITIC else config.policy).fsdp_config,
                lora=config.policy.model.lora if name == POLICY else None,
                is_frozen=name in (REFERENCE, TEACHER),
                has_value_head=name == CRITIC,
            )
            for name, model in models.items()
        }
        policy = self.models[POLICY]
        self._views = {PERTURBED: policy.perturbed}
        if policy.adapters:
            self._views[REFERENCE] = policy.adapters.disabled

    def info(self) -> RankInfo:
        views = dict.fromkeys(self._views, self.models[POLICY].info)
        return RankInfo(self.mesh.data_rank, views | {name: model.info for name, model in self.models.items()})

    @torch.no_grad()
    def forward(
        self, name: str, share: Sequence[MicroBatch], passes: int, temperature: float
    ) -> list[ForwardBackwardResult]:
        """Computes the outputs of each of `share`, and then pads up to `passes`."""
        with self._model(name) as model:
            outputs = [model.forward(each.pack, temperature, prefix).cpu() for each, prefix in self._run(share, passes)]
        return [ForwardBackwardResult(own, {}) for own in outputs[: len(share)]]

    def forward_backward(
        self, name: str, share: Sequence[MicroBatch], passes: int, temperature: float
    ) -> list[ForwardBackwardResult]:
        """Adds the gradient of each of `share`, and then pads up to `passes`."""
        model = self.models[name]
        try:
            results = [self._backward(model, each, temperature, prefix) for each, prefix in self._run(share, passes)]
        except Exception:
            model.optimizer.zero_grad()
            raise
        return results[: len(share)]

    def optim_step(self, name: str, settings: AdamSettings) -> float | None:
        return self.models[name].optim_step(settings)

    def weights[T](
        self, name: str, receive: Callable[[WeightStream], T], file_dtype: torch.dtype | None, adapter: bool
    ) -> T:
        with self._model(name) as model:
            if adapter:
                assert model.adapters
                return receive(self.mesh.stream(model.adapters.weights(self.mesh, file_dtype or torch.float32)))
            tensors = model.weights() if file_dtype is None else model.file_weights(file_dtype, for_server=True)
            return receive(self.mesh.stream(tensors))

    def save(self, name: str, folder: Path) -> None:
        save_checkpoint(self.models[name], folder)

    def load(self, name: str, folder: Path) -> bool:
        """Loads a checkpoint, and returns whether it holds such a model at all."""
        return load_checkpoint(self.models[name], folder)

    def export(self, name: str, folder: Path) -> None:
        model = self.models[name]
        if model.adapters and self._config.policy.model.lora.exports_adapter:
            model.adapters.export(folder, self.mesh)
            return
        export_model(model, folder, self.mesh, in_float32=self._config.export_dtype == "float32")
        if model.adapters:  # not beside the model, or transformers would apply it a second time
            model.adapters.export(folder / "adapter", self.mesh)

    def offload(self) -> None:
        self._move(_CPU)

    def reload(self) -> None:
        self._move(self.device)

    @contextmanager
    def _model(self, name: str) -> Iterator[TorchModel]:
        """Gives the model of this id, which may be the policy under a passing change."""
        if name in self.models:
            yield self.models[name]
        else:
            with self._views[name]():
                yield self.models[POLICY]

    def _run(self, share: Sequence[MicroBatch], passes: int) -> Iterator[tuple[MicroBatch, PrefixStates | None]]:
        """Yields each pass in turn. A shared prefix goes backward once the last pack on it has."""
        padded = [*share, *[MicroBatch(_PADDING)] * (passes - len(share))]
        for prefix, on_prefix in groupby(padded, lambda each: each.pack.prefix):
            states = PrefixStates() if prefix else None
            for micro_batch in on_prefix:
                if self.mesh.any(self.cancelled.is_set()):
                    raise InterruptedError
                yield micro_batch, states
            if states:
                states.backward()

    def _backward(
        self, model: TorchModel, micro_batch: MicroBatch, temperature: float, prefix: PrefixStates | None
    ) -> ForwardBackwardResult:
        loss, entropies = micro_batch.loss, list[Tensor]()
        outputs = model.forward(micro_batch.pack, temperature, prefix, entropies.append)
        metrics: dict[str, Tensor]
        if loss is None:
            total, metrics = outputs.sum() * 0, {}
        else:
            losses, metrics = loss.function(outputs, **{key: each.to(self.device) for key, each in loss.inputs.items()})
            total = (losses * loss.weights.to(self.device)).sum()
        (total * self.mesh.data_parallel_size).backward()  # FSDP averages over the groups, and a loss is a sum
        metrics = metrics | {"loss": total} | ({"entropy": torch.cat(entropies)} if entropies else {})
        return ForwardBackwardResult(outputs.detach().cpu(), {key: each.sum().item() for key, each in metrics.items()})

    def _move(self, device: torch.device) -> None:
        if self.device.type == "cuda":
            for model in self.models.values():
                model.move(device)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def load_worker(config: UpdateConfig) -> TorchWorker:
    """Loads the models that `config` names. Each waits in host memory until the rank has taken its part."""
    policy, needs_copy = config.policy.model, config.algorithm.needs_reference and not config.policy.model.lora.rank
    sources = {
        POLICY: (policy.path, "policy"),
        REFERENCE: (policy.path if needs_copy else None, "policy"),
        TEACHER: (config.teacher.model.path, "teacher"),
        CRITIC: (config.critic.model.path, "critic"),
    }
    models = {
        name: load_model(path, "auto", _CPU, f"trainer.{section}.model.path")
        for name, (path, section) in sources.items()
        if path
    }
    return TorchWorker(models, config, default_device())


def export_checkpoint(config: UpdateConfig, checkpoint: Path, folder: Path, *, for_bf16: bool) -> None:
    """Writes a checkpoint's policy as a whole model, on the CPU. `config` is that of its run.

    It is in float32, unless an engine that loads it in bfloat16 would then round a merged adapter away.
    """
    policy = TorchWorker({POLICY: load_model(config.policy.model.path, "auto", _CPU)}, config).models[POLICY]
    load_checkpoint(policy, checkpoint, weights_only=True)
    export_model(policy, folder, Mesh(_CPU), in_float32=not (for_bf16 and policy.adapters))
