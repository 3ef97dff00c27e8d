"""Holds one model on one rank: its shard of the weights, its LoRA adapters and its optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion

from skyrl_agent.errors import UserError
from skyrl_agent.models.architectures import packing_for
from skyrl_agent.models.layers import for_reloading, stored_buffers, vision_modules
from skyrl_agent.models.weights import AdapterShape
from skyrl_agent.training.backend import AdamSettings, ModelInfo
from skyrl_agent.training.backends.pytorch.attention import PrefixStates
from skyrl_agent.training.backends.pytorch.forward import LogprobModule, ValueModule, pass_cost
from skyrl_agent.training.backends.pytorch.head import OnEntropy
from skyrl_agent.training.backends.pytorch.sharding import Mesh, decoder_layers, reshard
from skyrl_agent.training.config import FsdpConfig, LoraConfig, UpdateConfig
from skyrl_agent.training.packing import Pack, Packer

_ADAPTER = "default"


def uses_bf16(config: UpdateConfig, device: torch.device) -> bool:
    if config.bf16 is None:
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return config.bf16


class TorchModel:
    """Takes over a transformers model, and places it on the mesh."""

    def __init__(
        self,
        model: Any,
        config: UpdateConfig,
        mesh: Mesh,
        *,
        fsdp: FsdpConfig,
        lora: LoraConfig | None,
        is_frozen: bool,
        has_value_head: bool,
    ) -> None:
        self.has_value_head = has_value_head
        self.loaded_dtype: torch.dtype = model.dtype
        self.loaded_dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        self.buffer_names = [] if has_value_head else stored_buffers(model)
        """Of the tensors that no optimizer changes, and that an engine or an export needs all the same."""
        self._mesh = mesh
        self._stays_on_host = mesh.is_distributed and fsdp.cpu_offload
        for part in vision_modules(model).values():
            part.requires_grad_(False)
        # Before sharding: FSDP would silently not synchronise adapters that came after it.
        self.adapters = LoraAdapters(model, lora) if lora and lora.rank else None

        bf16 = uses_bf16(config, mesh.device)
        uses_trees = config.prefix_trees and packing_for(model.config).uses_trees
        packer = Packer(config.token_budget, uses_trees, pass_cost(model, mesh), mesh.data_parallel_size)
        adapter = self.adapters.shape if self.adapters else None
        self.info = ModelInfo(packer, model.config.get_text_config().vocab_size, bf16, adapter)

        if is_frozen:
            model.requires_grad_(False)
        elif config.gradient_checkpointing:
            # transformers' own switch works only in training mode, which would turn dropout on.
            for layer in decoder_layers(model):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        kind = ValueModule if has_value_head else LogprobModule
        self.module = kind(model, mesh.device, bf16=bf16)
        mesh.place(self.module, fsdp, dtype=torch.bfloat16 if bf16 and is_frozen else torch.float32, bf16=bf16)

        self.root: Any = self.module if has_value_head else model
        """The module that the weights are named from."""
        self.trainable = {name: weight for name, weight in self.root.named_parameters() if weight.requires_grad}
        # Each step brings its own settings. The group of a frozen model is empty.
        self.optimizer = torch.optim.AdamW([{"params": list(self.trainable.values())}], fused=True)

    def forward(
        self, pack: Pack, temperature: float = 1.0, prefix: PrefixStates | None = None, on_entropy: OnEntropy = None
    ) -> Tensor:
        """Returns the log-probability, or the value, of each of the pack's targets."""
        outputs: Tensor = self.module(pack, temperature, prefix, on_entropy)
        if not torch.is_grad_enabled():
            reshard(self.module)
        return outputs

    def optim_step(self, settings: AdamSettings) -> float | None:
        """Applies and clears the gradient. Returns its norm, or None if it was not finite and so was not applied."""
        total = torch.nn.utils.clip_grad_norm_(self.trainable.values(), settings.max_grad_norm, foreach=True)
        norm = self._mesh.gather(total)
        if is_finite := bool(norm.isfinite()):
            self.optimizer.param_groups[0].update(
                lr=settings.lr, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
            )
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item() if is_finite else None

    def weights(self, *, merged: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields whole tensors, one at a time, named as in a freshly loaded model. Adapters count only if `merged`."""
        if self.adapters:
            yield from self.adapters.base_weights(self.root, self._mesh, merged=merged)
        else:
            yield from ((name, self._mesh.gather(parameter)) for name, parameter in self.root.named_parameters())
        yield from ((name, self._mesh.gather(self.root.get_buffer(name))) for name in self.buffer_names)

    def file_weights(self, dtype: torch.dtype, *, for_server: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights named and split as in a model's files.

        `for_server` gives a tied head its own entry too, and splits what a server cannot reload whole. Only without it
        are adapters merged in.
        """
        ties = getattr(self.root, "all_tied_weights_keys", {}) if for_server else {}
        for name, tensor in self.weights(merged=not for_server):
            tensor = tensor if name in self.buffer_names else tensor.to(dtype)  # the trainer never rounds those
            for pair in revert_weight_conversion(self.root, {name: tensor}).items():
                yield from for_reloading(self.root.config, *pair).items() if for_server else [pair]
            if copies := {copy_name: tensor for copy_name, source in ties.items() if source == name}:
                yield from revert_weight_conversion(self.root, copies).items()

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        """Halves every weight meanwhile, and makes any adapters random.

        Doubling the weights again loses nothing, and a damped model rounds no worse.
        """
        self.scale(0.5)
        try:
            with self.adapters.randomized() if self.adapters else nullcontext():
                yield
        finally:
            self.scale(2.0)

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        """Multiplies every weight but the adapters' by `factor`."""
        for name, parameter in self.root.named_parameters():
            if ".lora_" not in name:
                parameter.mul_(factor)

    def move(self, device: torch.device) -> None:
        """Moves the weights and the optimizer's state, unless FSDP keeps them in host memory anyway."""
        if not self._stays_on_host:
            self.module.to(device)
            for state in self.optimizer.state.values():
                state.update({name: tensor.to(device) for name, tensor in state.items()})


class LoraAdapters:
    """Adds low-rank adapters to `model` in place, through peft, and freezes the rest of it."""

    def __init__(self, model: Any, config: LoraConfig) -> None:
        import peft

        head = model.get_output_embeddings()
        linear = [name for name, module in model.named_modules() if type(module) is nn.Linear and module is not head]
        linear = [name for name in linear if not name.startswith(tuple(vision_modules(model)))]
        wanted = config.target_modules
        targets = [name for name in linear if wanted == "all-linear" or name.rpartition(".")[2] in wanted]
        available = sorted({name.rpartition(".")[2] for name in linear})
        if not targets or (wanted != "all-linear" and not set(wanted) <= set(available)):
            raise UserError(
                f"trainer.policy.model.lora.target_modules: this model's linear layers are {', '.join(available)}."
            )
        settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # every rank must start from the same adapters
            self._wrapped = peft.get_peft_model(model, settings)
        self._layers = {name: model.get_submodule(name) for name in targets}
        self._scaling = config.alpha / config.rank
        self.shape = AdapterShape(config.rank, tuple(targets))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Switches the adapters off meanwhile. peft's own switch would unfreeze and refreeze weights."""
        for layer in self._layers.values():
            layer.set_scale(_ADAPTER, 0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(_ADAPTER, 1)

    @contextmanager
    def randomized(self) -> Iterator[None]:
        """Gives each B the same random values every time, which change a layer about as much as its own weights do.

        B starts at zero, where an engine that ignored the adapters would pass for one that applies them.
        """
        ups = [layer.lora_B[_ADAPTER].weight.detach() for layer in self._layers.values()]
        shards = [up.to_local() if isinstance(up, DTensor) else up for up in ups]
        trained, generator = [shard.clone() for shard in shards], torch.Generator().manual_seed(0)
        try:
            for shard in shards:
                shard.copy_(torch.randn(shard.shape, generator=generator) / (self._scaling * self.shape.rank**0.5))
            yield
        finally:
            for shard, values in zip(shards, trained, strict=True):
                shard.copy_(values)

    def weights(self, mesh: Mesh, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the adapters' whole matrices, as `AdapterShape` describes them."""
        for name, layer in self._layers.items():
            yield f"{name}.lora_A.weight", mesh.gather(layer.lora_A[_ADAPTER].weight).to(dtype)
            yield f"{name}.lora_B.weight", (self._scaling * mesh.gather(layer.lora_B[_ADAPTER].weight)).to(dtype)

    def base_weights(self, model: nn.Module, mesh: Mesh, *, merged: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's own whole weights, under the names that they had before the adapters came."""
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                continue
            tensor = mesh.gather(parameter)
            if merged and (layer := self._layers.get(name.removesuffix(".base_layer.weight"))):
                down, up = (mesh.gather(matrices[_ADAPTER].weight) for matrices in (layer.lora_A, layer.lora_B))
                tensor = tensor + self._scaling * up @ down
            yield name.replace(".base_layer.", "."), tensor

    def export(self, folder: Path, mesh: Mesh) -> None:
        """Writes the adapters alone, for peft."""
        weights = {name: mesh.gather(p).cpu() for name, p in self._wrapped.named_parameters() if p.requires_grad}
        if mesh.rank == 0:
            self._wrapped.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
