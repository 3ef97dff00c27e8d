"""Estimates a training run's GPU and host memory from its model's config, and finds a layout that fits.

The sizes of weights, gradients and optimizer state are exact. Activations follow one measurement, of an 8B model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import torch

from skyrl_agent.config import Config
from skyrl_agent.config.environments import host_memory
from skyrl_agent.errors import UserError
from skyrl_agent.models.architectures import head_width
from skyrl_agent.models.loading import load_skeleton, lora_parameters

_MAX_NODES = 64
_SHORTEST_CONTEXT = 1024
_ENGINE_OVERHEAD = 2e9  # vLLM's activations and CUDA graphs, inside its share of a GPU
_CPU_CACHE_GB = {"embedded": 1, "vllm": 2}

_KEYS = {
    "checkpointing": "trainer.gradient_checkpointing",
    "pass_tokens": "trainer.max_tokens_per_microbatch",
    "fsdp_size": "trainer.policy.fsdp_config.fsdp_size",
    "offload": "trainer.policy.fsdp_config.cpu_offload",
    "ranks_per_node": "trainer.placement.policy_num_gpus_per_node",
    "nodes": "trainer.placement.policy_num_nodes",
    "engines": "generator.inference_engine.num_engines",
    "engine_gpus": "generator.inference_engine.tensor_parallel_size",
    "context": "trainer.algorithm.max_seq_len",
}


@dataclass(frozen=True)
class NodeSize:
    """Holds what one node has. Memory is in bytes."""

    gpus: int
    gpu_memory: float
    host_memory: float


@dataclass(frozen=True)
class MemoryEstimate:
    """Holds the bytes that a run needs. With no GPU, all of them are on the host."""

    rank: float
    """On the GPU of each trainer rank."""
    engine_weights: float
    """On each GPU of a vLLM engine."""
    context: float
    """The keys and values of one whole context, on each GPU of an engine."""
    host: float
    """On each of the trainer's nodes."""


@dataclass(frozen=True)
class _Settings:
    """Holds the values of the keys that decide the memory."""

    checkpointing: bool
    pass_tokens: int
    fsdp_size: int
    offload: bool
    ranks_per_node: int
    nodes: int
    engines: int
    engine_gpus: int
    context: int


@dataclass(frozen=True)
class _ModelSize:
    """Counts one model's parameters."""

    total: int
    trained: int
    unsharded: int
    """The embeddings, the head and a layer, which FSDP holds whole during a pass."""
    itemsize: int
    config: Any


def this_node() -> NodeSize:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpu_memory = min((torch.cuda.get_device_properties(index).total_memory for index in range(gpus)), default=0)
    return NodeSize(gpus, gpu_memory, host_memory())


def check_memory(config: Config, node: NodeSize) -> str:
    """Describe the memory that training needs. Raise UserError, naming a layout that fits, if `node` has too little."""
    estimator = MemoryEstimator(config, on_gpu=bool(node.gpus) or not config.trainer.placement.allow_cpu)
    summary = estimator.describe(node)
    if estimator.on_gpu and not node.gpus:  # this is not the machine that will train
        return summary
    if not (shortage := estimator.shortage(estimator.settings, node)):
        return summary
    overrides = estimator.fitting_overrides(node)
    fix = f"This fits: {' '.join(overrides)}" if overrides else "Choose a smaller model, LoRA, or a larger machine."
    raise UserError(f"{shortage}. It needs {summary}.\n{fix}")


class MemoryEstimator:
    """Estimates the memory of `config`, and of other layouts of its models."""

    def __init__(self, config: Config, *, on_gpu: bool) -> None:
        trainer, self._engine = config.trainer, config.generator.inference_engine
        policy, placement = trainer.policy, trainer.placement
        self.on_gpu = on_gpu
        self.settings = _Settings(
            checkpointing=trainer.gradient_checkpointing,
            pass_tokens=trainer.token_budget,
            fsdp_size=policy.fsdp_config.fsdp_size,
            offload=policy.fsdp_config.cpu_offload,
            ranks_per_node=placement.policy_num_gpus_per_node,
            nodes=placement.policy_num_nodes,
            engines=self._engine.num_engines,
            engine_gpus=self._engine.tensor_parallel_size,
            context=trainer.algorithm.max_seq_len,
        )
        self._starts_vllm = self._engine.backend == "vllm" and not self._engine.remote_urls
        self._colocated = self._starts_vllm and placement.colocate_all
        self._compute_size = 2 if (on_gpu if trainer.bf16 is None else trainer.bf16) else 4
        self._policy = _model_size(policy.model.path, "policy", policy.model.lora.rank)
        self._trained, self._frozen = [self._policy], []
        if trainer.algorithm.needs_reference and not policy.model.lora.rank:
            self._frozen.append(self._policy)
        if path := trainer.teacher.model.path:
            self._frozen.append(_model_size(path, "teacher"))
        if path := trainer.critic.model.path:
            self._trained.append(_model_size(path, "critic"))

    def estimate(self, settings: _Settings) -> MemoryEstimate:
        ranks, policy = settings.nodes * settings.ranks_per_node, self._policy
        shards = settings.fsdp_size if 0 < settings.fsdp_size < ranks else ranks
        # A float32 copy of each weight, and for each that is trained a gradient and AdamW's two moments.
        state = sum(4 * model.total + 12 * model.trained for model in self._trained) / shards
        state += sum(self._compute_size * model.total for model in self._frozen) / shards
        in_pass = max(self._pass_bytes(model, settings, is_sharded=ranks > 1) for model in self._trained)

        text = policy.config
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        layers = [kind for kind in getattr(text, "layer_types", None) or () if kind != "linear_attention"]
        context = 2 * (len(layers) or text.num_hidden_layers) * head_width(text) * settings.context
        context *= self._compute_size * max(1, heads // settings.engine_gpus)
        is_fp8 = "fp8" in str(self._engine.engine_init_kwargs.get("quantization"))
        weights = policy.total * (1 if is_fp8 else self._compute_size) / settings.engine_gpus
        cache = (self._engine.kv_cache_gb or (0 if self.on_gpu else _CPU_CACHE_GB[self._engine.backend])) * 1e9
        embedded = weights + max(cache, context) if self._engine.backend == "embedded" else 0

        # Every rank loads each whole model before it keeps its part.
        loading = settings.ranks_per_node * sum(model.total * model.itemsize for model in self._trained + self._frozen)
        if not self.on_gpu:
            servers = settings.engines * (weights + cache) * self._starts_vllm
            host = max(loading, settings.ranks_per_node * (state + in_pass) + embedded + servers)
            return MemoryEstimate(0, 0, 0, host)
        offloads = settings.offload and ranks > 1
        gradients = sum(4 * model.trained for model in self._trained) / shards
        on_host = state if offloads else (state - gradients) * self._colocated
        if self._colocated and policy.trained < policy.total:  # under LoRA, a sleeping server keeps its weights
            on_host += weights
        return MemoryEstimate(
            rank=state * (not offloads) + in_pass + embedded,
            engine_weights=weights * self._starts_vllm,
            context=context,
            host=max(loading, settings.ranks_per_node * on_host),
        )

    def describe(self, node: NodeSize) -> str:
        need = self.estimate(self.settings)
        if not self.on_gpu:
            return f"about {_gb(need.host)} of memory for the models"
        parts = [f"about {_gb(need.rank)} on each trainer GPU", f"{_gb(need.host)} of host memory on each node"]
        if self._starts_vllm:
            room = f", so {self._contexts(need, node)} fit" if node.gpus else ""
            parts.append(
                f"{_gb(need.engine_weights)} on each engine GPU, plus {_gb(need.context)} for each whole context{room}"
            )
        return "; ".join(parts)

    def shortage(self, settings: _Settings, node: NodeSize) -> str | None:
        """Say what `node` has too little of, if anything."""
        need = self.estimate(settings)
        if need.rank > node.gpu_memory:
            return f"the trainer does not fit on GPUs of {_gb(node.gpu_memory)}"
        if need.engine_weights and self._contexts(need, node) < 1:
            return f"an engine cannot hold its model and one context on GPUs of {_gb(node.gpu_memory)}"
        if need.host > node.host_memory:
            return f"the run does not fit in {_gb(node.host_memory)} of host memory"
        return None

    def fitting_overrides(self, node: NodeSize) -> list[str]:
        """List the overrides of the first layout that fits, or none if there is no such layout."""
        found = next((each for each in self._layouts(node) if not self.shortage(each, node)), self.settings)
        values = {field.name: getattr(found, field.name) for field in fields(found)}
        changed = {name: value for name, value in values.items() if value != getattr(self.settings, name)}
        return [f"{_KEYS[name]}={str(value).lower()}" for name, value in changed.items()]

    def _layouts(self, node: NodeSize) -> Iterator[_Settings]:
        """Yield layouts in the order of their cost. A shorter context comes last, as it changes what is learnt."""
        now = self.settings
        spare = 0 if self._colocated or not self._starts_vllm else now.engines * now.engine_gpus
        can_shard = self.on_gpu and self._engine.backend == "vllm"
        contexts = [now.context >> n for n in range(16) if n == 0 or now.context >> n >= _SHORTEST_CONTEXT]
        nodes = [now.nodes << n for n in range(7 if can_shard else 1) if n == 0 or now.nodes << n <= _MAX_NODES]
        per_node = [now.ranks_per_node, max(now.ranks_per_node, (node.gpus - spare) * can_shard)]
        # Each of an engine's GPUs takes a whole number of heads.
        merges = [n for n in (1, 2, 4, 8) if n == 1 or (now.engine_gpus * n <= node.gpus and self._starts_vllm)]
        merges = [n for n in merges if n == 1 or self._policy.config.num_attention_heads % (now.engine_gpus * n) == 0]
        for context, count, offload, ranks, merged in product(contexts, nodes, (now.offload, True), per_node, merges):
            if self._colocated and max(1, now.engines // merged) * now.engine_gpus * merged > ranks * count:
                continue
            layout = replace(
                now,
                offload=offload,
                ranks_per_node=ranks,
                nodes=count,
                engines=max(1, now.engines // merged),
                engine_gpus=now.engine_gpus * merged,
                context=context,
                pass_tokens=now.pass_tokens if context == now.context else min(now.pass_tokens, context),
            )
            yield layout
            yield replace(layout, checkpointing=True, fsdp_size=-1, pass_tokens=min(now.pass_tokens, context))

    def _pass_bytes(self, model: _ModelSize, settings: _Settings, *, is_sharded: bool) -> float:
        text = model.config
        experts = getattr(text, "num_experts_per_tok", None) or 1
        width = experts * (getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", 0))
        layer, layers = 13 * text.hidden_size + 4 * width, text.num_hidden_layers
        for_token = layers * text.hidden_size + layer if settings.checkpointing else layers * layer
        gathered = model.unsharded * (self._compute_size + 4 * (model.trained == model.total)) * is_sharded
        return float(max(settings.pass_tokens, settings.context) * for_token * self._compute_size + gathered)

    def _contexts(self, need: MemoryEstimate, node: NodeSize) -> int:
        free = self._engine.gpu_memory_utilization * node.gpu_memory - need.engine_weights - _ENGINE_OVERHEAD
        return max(0, int(min(free, (self._engine.kv_cache_gb or 0) * 2**30 or free) // need.context))


def _model_size(path: str, section: str, lora_rank: int = 0) -> _ModelSize:
    model = load_skeleton(path, f"trainer.{section}.model.path")
    total, text = model.num_parameters(), model.config.get_text_config()
    adapters = lora_parameters(model, lora_rank)
    outer = text.vocab_size * text.hidden_size * (1 if model.config.tie_word_embeddings else 2)
    unsharded = outer + (total - outer) // text.num_hidden_layers
    return _ModelSize(total, adapters or total, unsharded, model.dtype.itemsize, text)


def _gb(size: float) -> str:
    return f"{size / 1e9:,.{int(size < 1e10)}f} GB"
