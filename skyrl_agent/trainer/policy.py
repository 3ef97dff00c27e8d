"""One rank's part of the policy: its weights and its optimizer. On several ranks, every method is collective."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion

from skyrl_agent.episode import Group
from skyrl_agent.models import shares_prefixes
from skyrl_agent.tokens import TokenTree
from skyrl_agent.trainer import collectives
from skyrl_agent.trainer.batch import Branch
from skyrl_agent.trainer.config import UpdateConfig
from skyrl_agent.trainer.head import OnEntropy
from skyrl_agent.trainer.learning_rate import learning_rate
from skyrl_agent.trainer.lora import Adapters
from skyrl_agent.trainer.packing import Pack, pack_flat
from skyrl_agent.trainer.scoring import Scorer, pass_cost
from skyrl_agent.trainer.sharding import cast_parameters, create_mesh, decoder_layers, reshard, shard
from skyrl_agent.trainer.shards import write_safetensors
from skyrl_agent.trainer.state import load_state, save_state
from skyrl_agent.trainer.update import Update


def uses_bf16(config: UpdateConfig, device: torch.device) -> bool:
    if config.bf16 is None:
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return config.bf16


class Policy:
    """Takes over `model`, and `reference` if the KL loss needs one. In a process group it shards them."""

    def __init__(
        self,
        model: Any,
        config: UpdateConfig,
        *,
        temperature: float,
        mask_overlong: bool = False,
        max_reply_tokens: int | None = None,
        reference: Any = None,
        device: torch.device | None = None,
        last_step: int | None = None,
    ) -> None:
        self.model = model
        self.hf_config = model.config
        self.device: torch.device = device or model.device
        self.rank, self.world_size = collectives.rank(), collectives.world_size()
        self.version = 0
        """How many steps have been taken."""
        self.metrics: dict[str, float | None] = {}
        """Of the latest of them."""
        self.is_mid_step = False
        """Whether the weights hold some of a step's updates, and so are no version at all."""
        self.bf16 = uses_bf16(config, self.device)
        self.uses_trees = config.prefix_trees and shares_prefixes(model.config, config.algorithm.max_seq_len)
        self.config = config
        self._temperature = temperature
        self._mask_overlong = mask_overlong
        self._max_reply_tokens = max_reply_tokens
        self._last_step = last_step
        self._abandoned = threading.Event()
        self._cost = pass_cost(model, self.device)

        lora = config.policy.model.lora
        self._adapters = Adapters(model, lora) if lora.rank else None
        if config.gradient_checkpointing:
            # transformers' own switch works only in training mode, which would turn dropout on.
            for layer in decoder_layers(model):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._mesh = create_mesh(config.policy.fsdp_config, self.device) if dist.is_initialized() else None
        self._scorer = self._placed(model, torch.float32)
        frozen_dtype = torch.bfloat16 if self.bf16 else torch.float32
        self._reference = reference and self._placed(reference.requires_grad_(False), frozen_dtype)

        self._trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        settings = config.policy.optimizer_config
        self._optimizer = torch.optim.AdamW(
            self._trainable.values(), settings.lr, settings.adam_betas, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, groups: Sequence[Group]) -> dict[str, float | None]:
        """Train on one batch, and return its metrics."""
        return self._finish_step(self.update().run(groups))

    def imitate(self, trees: Sequence[TokenTree]) -> dict[str, float | None]:
        """Take a supervised step on the replies of `trees`."""
        return self._finish_step(self.update().imitate(trees))

    def update(self) -> Update:
        return Update(
            self.config,
            score=partial(self._score, self._scorer),
            score_reference=self._score_reference if self.config.algorithm.needs_reference else None,
            apply_gradient=self._apply_gradient,
            cost=self._cost,
            uses_trees=self.uses_trees,
            mask_overlong=self._mask_overlong,
            version=self.version,
            abandoned=self._abandoned,
            max_reply_tokens=self._max_reply_tokens,
        )

    def abandon_step(self) -> None:
        """From another thread: make `step` raise InterruptedError, unless it has changed a weight and must finish."""
        self._abandoned.set()

    @torch.no_grad()
    def probe(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability, at temperature 1, of each token after the first."""
        (pack,) = pack_flat([Branch(list(token_ids), list(range(1, len(token_ids))), first_term=0)])
        return self._score(self._scorer, pack, temperature=1.0).tolist()

    @torch.no_grad()
    def scale_weights(self, factor_of: Callable[[str], float]) -> None:
        for name, parameter in self.model.named_parameters():
            if (factor := factor_of(name.replace(".base_layer.", "."))) != 1 and ".lora_" not in name:
                parameter.mul_(factor)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, named as in a freshly loaded model, with any adapters merged in."""
        if self._adapters:
            return self._adapters.merged(self.model, self.device)
        return ((name, collectives.whole(p, self.device)) for name, p in self.model.named_parameters())

    def checkpoint_weights(self, dtype: torch.dtype, *, untied: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The same, named and split as in a model's files. If `untied`, a tied head is there under its own name too."""
        ties = getattr(self.model, "all_tied_weights_keys", {}) if untied else {}
        for name, tensor in self.weights():
            tensor = tensor.to(dtype)
            yield from revert_weight_conversion(self.model, {name: tensor}).items()
            yield from ((copy_name, tensor) for copy_name, source in ties.items() if source == name)

    def offload(self, weights: bool) -> None:
        """Leave the device's memory to an engine: the optimizer's state and the reference, and perhaps the weights."""
        self._move(torch.device("cpu"), weights=weights, rest=True)

    def reload(self, optimizer: bool) -> None:
        self._move(self.device, weights=True, rest=optimizer)

    def save(self, folder: Path) -> None:
        save_state(folder, self._trainable, self._optimizer)

    def load(self, folder: Path, version: int, *, weights_only: bool = False) -> None:
        load_state(folder, self._trainable, self._optimizer, weights_only=weights_only)
        self.version = version

    def export(self, folder: Path, *, merged: bool = False) -> None:
        if self._adapters and self.config.policy.model.lora.exports_adapter and not merged:
            self._adapters.export(folder, self.device)
            return
        write_safetensors(self.checkpoint_weights(torch.float32, untied=False), folder)
        if self.rank == 0:
            description = copy.deepcopy(self.hf_config)
            description.dtype = torch.float32
            description.architectures = description.architectures or [type(self.model).__name__]
            description.save_pretrained(folder)
            # Not `save_pretrained`, which refuses some settings that published models have.
            self.model.generation_config.to_json_file(folder / "generation_config.json")

    def _finish_step(self, metrics: dict[str, float | None]) -> dict[str, float | None]:
        self.metrics = metrics | {"policy/lr": self._rate() if metrics["policy/updates"] else None}
        self.version, self.is_mid_step = self.version + 1, False
        return self.metrics

    def _rate(self) -> float:
        return learning_rate(self.config.policy.optimizer_config, self.version + 1, self._last_step)

    def _placed(self, model: Any, dtype: torch.dtype) -> Scorer:
        scorer = Scorer(model, self.device, uses_trees=self.uses_trees, bf16=self.bf16)
        if self._mesh:
            shard(scorer, self._mesh, self.config.policy.fsdp_config, dtype=dtype, bf16=self.bf16)
        else:
            cast_parameters(scorer.to(self.device), dtype)
        return scorer

    def _score(
        self, scorer: Scorer, pack: Pack, temperature: float | None = None, on_entropy: OnEntropy = None
    ) -> Tensor:
        logprobs: Tensor = scorer(pack, temperature or self._temperature, on_entropy)
        if not torch.is_grad_enabled():
            reshard(scorer)
        return logprobs

    def _score_reference(self, pack: Pack) -> Tensor:
        if self._adapters is None:
            return self._score(self._reference, pack)
        with self._adapters.switched_off():
            return self._score(self._scorer, pack)

    def _apply_gradient(self) -> float | None:
        self.is_mid_step = True
        limit = self.config.policy.optimizer_config.max_grad_norm
        total = torch.nn.utils.clip_grad_norm_(self._trainable.values(), limit, foreach=True)
        norm = collectives.whole(total, self.device)
        if is_finite := bool(norm.isfinite()):
            self._optimizer.param_groups[0]["lr"] = self._rate()
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item() if is_finite else None

    def _move(self, device: torch.device, *, weights: bool, rest: bool) -> None:
        if self.device.type == "cpu":
            return
        if not (self._mesh and self.config.policy.fsdp_config.cpu_offload):  # which keeps them all on the host
            if weights:
                self._scorer.to(device)
            if rest:
                for state in self._optimizer.state.values():
                    state.update({name: tensor.to(device) for name, tensor in state.items()})
                if self._reference:
                    self._reference.to(device)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
