"""Defines the keys under `trainer` that shape an update."""

import math
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from skyrl_agent.algorithms.config import AlgorithmConfig
from skyrl_agent.inputs.schema import Section

type _Beta = Annotated[float, Field(ge=0, lt=1)]


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """Above 0, train low-rank adapters and leave the model's own weights as they are."""
    alpha: PositiveFloat = 16
    """An adapter's update is scaled by `alpha / rank`."""
    target_modules: Literal["all-linear"] | list[str] = "all-linear"
    """The names of the linear layers to adapt."""
    export: Literal["merged", "adapter"] = "merged"
    """Export a whole model with the adapters `merged` in, and them in its `adapter/`, or only the `adapter`."""

    @property
    def exports_adapter(self) -> bool:
        return self.rank > 0 and self.export == "adapter"


class ModelConfig(Section):
    path: str = Field(min_length=1)
    """A Hugging Face model name, or a folder that transformers loads."""
    lora: LoraConfig = LoraConfig()


class FsdpConfig(Section):
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory, and step the optimizer there."""
    reshard_after_forward: bool = True
    """Off, each layer stays whole until its backward pass: less traffic, and the whole model in memory."""
    fsdp_size: int = Field(default=-1, ge=-1)
    """Shard over this many ranks, and replicate across such sets. -1 shards over all."""


class PlacementConfig(Section):
    policy_num_nodes: PositiveInt = 1
    """Machines that the trainer runs on."""
    policy_num_gpus_per_node: PositiveInt = 1
    """Trainer ranks on each. More than one rank in all needs Ray."""
    ref_num_nodes: PositiveInt | None = None
    """The reference model is sharded beside the policy, so this can only repeat `policy_num_nodes`."""
    ref_num_gpus_per_node: PositiveInt | None = None
    """Likewise, it can only repeat `policy_num_gpus_per_node`."""
    critic_num_nodes: PositiveInt | None = None
    """The critic is sharded beside the policy, so this can only repeat `policy_num_nodes`."""
    critic_num_gpus_per_node: PositiveInt | None = None
    """Likewise, it can only repeat `policy_num_gpus_per_node`."""
    colocate_all: bool = True
    """vLLM engines use the trainer's GPUs, and the two take turns. Off, engines get GPUs of their own."""
    allow_cpu: bool = True
    """With no GPU, run each rank and engine as a CPU process. Off, the run stops at once instead."""
    ray_address: str | None = None
    """The Ray cluster to join, as `HOST:PORT` or `auto`. Unset, a run that needs Ray starts a private one."""

    @property
    def world_size(self) -> int:
        return self.policy_num_nodes * self.policy_num_gpus_per_node


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate."""
    adam_betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is scaled down to this norm."""
    num_warmup_steps: NonNegativeInt = 0
    """The rate rises to `lr` over this many updates. A step has one for each mini-batch and epoch."""
    scheduler: Literal["constant_with_warmup", "constant", "linear", "cosine"] = "constant_with_warmup"
    """After the warm-up the rate stays, or falls along a line or a cosine, towards 0 at the run's end."""

    @model_validator(mode="after")
    def _warm_up_is_used(self) -> Self:
        if self.scheduler == "constant" and self.num_warmup_steps:
            raise ValueError("scheduler=constant has no warm-up. Set it to constant_with_warmup.")
        return self

    @property
    def decays(self) -> bool:
        return self.scheduler in ("linear", "cosine")

    def learning_rate(self, step: int, last_step: int | None) -> float:
        """Returns the rate of an optimizer step, counted from 1, so that a resumed run needs no scheduler's state.

        No step has a rate of 0, which would waste its batch.
        """
        warmup = self.num_warmup_steps
        if step <= warmup:
            return self.lr * step / warmup
        if not self.decays:
            return self.lr
        if last_step is None:
            raise ValueError(f"a {self.scheduler} schedule needs the run's last step")
        progress = 1.0 if step > last_step else (step - warmup - 1) / (last_step - warmup)
        return self.lr * (1 - progress if self.scheduler == "linear" else (1 + math.cos(math.pi * progress)) / 2)


class PolicyConfig(Section):
    model: ModelConfig
    optimizer_config: OptimizerConfig = OptimizerConfig()
    fsdp_config: FsdpConfig = FsdpConfig()


class ModelPathConfig(Section):
    path: str | None = Field(default=None, min_length=1)
    """A Hugging Face name or a folder, of a model with the policy's tokenizer."""


class CriticOptimizerConfig(OptimizerConfig):
    lr: NonNegativeFloat = 5e-6
    """AdamW's learning rate."""


class CriticConfig(Section):
    model: ModelPathConfig = ModelPathConfig()
    optimizer_config: CriticOptimizerConfig = CriticOptimizerConfig()
    fsdp_config: FsdpConfig = FsdpConfig()


class TeacherConfig(Section):
    model: ModelPathConfig = ModelPathConfig()
    url: str | None = None
    """A vLLM server that holds the [teacher](algorithms.md#distillation), in place of `model.path`."""
    key_variable: str | None = Field(default=None, pattern=r"^[A-Za-z_]\w*$")
    """The environment variable that holds its key. Without it, no key is sent."""
    max_concurrency: PositiveInt = 32
    """Requests to it at once."""
    max_attempts: PositiveInt = 10
    """How often a request is made before the run stops. The pauses double from 1 s, up to a minute."""
    timeout_seconds: PositiveFloat = 600
    """For one request."""

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url := url if "://" in url else f"http://{url}")
        if parts.username or parts.password or parts.query:
            raise ValueError("must not hold credentials or a query. Name its key in trainer.teacher.key_variable.")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"{url} is not an address. Write it as http://HOST:PORT.")
        return url.rstrip("/").removesuffix("/v1")

    @property
    def is_set(self) -> bool:
        return bool(self.model.path or self.url)


class UpdateConfig(Section):
    policy: PolicyConfig
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    placement: PlacementConfig = PlacementConfig()
    policy_mini_batch_size: PositiveInt | None = None
    """Tasks in one optimizer step. By default the whole batch."""
    critic_mini_batch_size: PositiveInt | None = None
    """The same for the critic. By default the policy's."""
    update_epochs_per_batch: PositiveInt = 1
    """Passes over each batch."""
    micro_train_batch_size_per_gpu: PositiveInt = 1
    """The token budget of a forward and backward pass, in whole contexts of `max_seq_len`."""
    micro_forward_batch_size_per_gpu: PositiveInt | None = None
    """The same for passes without a gradient. Both kinds of pass use the same trees, so the smaller budget holds."""
    max_tokens_per_microbatch: PositiveInt | None = None
    """That budget in tokens instead. A longer branch goes alone. The budget never changes the gradient."""
    prefix_trees: bool = True
    """Compute shared tokens once. Off, or for a model where a tree would be wrong, every branch is a flat sequence."""
    gradient_checkpointing: bool = True
    """Recompute each layer in the backward pass: far less memory, for about a third more time."""
    bf16: bool | None = None
    """Compute in bfloat16, with float32 master weights and optimizer state. By default on for CUDA, off for a CPU."""
    export_dtype: Literal["auto", "float32"] = "auto"
    """`auto` [exports](run-folder.md#checkpoints-and-exports) the model in the type that it was loaded in."""

    @model_validator(mode="after")
    def _has_the_models_that_it_needs(self) -> Self:
        estimator, teacher = self.algorithm.advantage_estimator, self.teacher
        rules = [
            (
                estimator == "gae" and not self.critic.model.path,
                "advantage_estimator=gae needs a critic. Set trainer.critic.model.path, perhaps to the policy's.",
            ),
            (
                estimator != "gae" and (self.critic != CriticConfig() or self.critic_mini_batch_size),
                f"advantage_estimator={estimator} would ignore the critic. Set it to gae, or remove the critic's keys.",
            ),
            (
                not teacher.is_set and (estimator == "none" or self.algorithm.teacher_kl_coef != 1),
                "advantage_estimator=none and teacher_kl_coef need a teacher. "
                "Set trainer.teacher.model.path or trainer.teacher.url.",
            ),
            (teacher.url and teacher.model.path, "the teacher has both a model.path and a url. Set one to null."),
            (
                # An earlier release's config.yaml names a key's variable even with no teacher.
                not teacher.url and teacher != TeacherConfig(model=teacher.model, key_variable=teacher.key_variable),
                "the teacher's keys, but for model.path, are for a server. Set trainer.teacher.url, or remove them.",
            ),
        ]
        if problem := next((problem for is_broken, problem in rules if is_broken), ""):
            raise ValueError(problem)
        return self

    @property
    def critic_batch(self) -> int | None:
        return self.critic_mini_batch_size or self.policy_mini_batch_size

    @property
    def token_budget(self) -> int:
        training = self.micro_train_batch_size_per_gpu
        contexts = min(training, self.micro_forward_batch_size_per_gpu or training)
        return self.max_tokens_per_microbatch or contexts * self.algorithm.max_seq_len
