"""What is wrong with a config for one command. Keys that are wrong for every command are refused as they are loaded."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skyrl_agent.config.sections import Config

_NO_ENDPOINT = "generator.endpoint.base_url: an endpoint can be evaluated, but not trained. Remove the key."


def in_training(config: "Config") -> Iterator[str]:
    trainer, algorithm, sampling = config.trainer, config.trainer.algorithm, config.generator.sampling_params
    plays_once = config.generator.n_samples_per_prompt < 2
    if not config.data.train_data:
        yield "data.train_data: is empty. Set it to a folder of tasks."
    if config.generator.endpoint.base_url:
        yield _NO_ENDPOINT
    cut = "the trainer scores the whole distribution, so its gradient would not be that of what was sampled"
    if sampling.top_k > 0:
        yield f"generator.sampling_params.top_k: {cut}. Set it to -1."
    if sampling.top_p < 1:
        yield f"generator.sampling_params.top_p: {cut}. Set it to 1."
    if sampling.temperature == 0:
        yield "generator.sampling_params.temperature: at 0 a group's episodes are all alike. Set it above 0."
    if plays_once and algorithm.compares_episodes:
        yield (
            f"generator.n_samples_per_prompt: {algorithm.advantage_estimator.upper()} compares the episodes of a "
            "group. Set it to 2 or more."
        )
    if trainer.teacher.url and sampling.temperature != 1:
        yield (
            "generator.sampling_params.temperature: a teacher behind a URL scores at temperature 1, and the policy "
            "must be compared with it at the same. Set it to 1, or use trainer.teacher.model.path."
        )
    all_equal = "a group of one always has equal rewards. Set generator.n_samples_per_prompt to 2 or more"
    if plays_once and algorithm.dynamic_sampling.type:
        yield f"trainer.algorithm.dynamic_sampling.type: {all_equal}."
    if plays_once and trainer.curriculum.enabled:
        yield f"trainer.curriculum.enabled: {all_equal}."
    if algorithm.overlong_buffer > sampling.max_generate_length:
        yield (
            f"trainer.algorithm.overlong_buffer_len: {algorithm.overlong_buffer} is more than a whole reply. "
            f"Set it to at most max_generate_length ({sampling.max_generate_length})."
        )


def in_imitation(config: "Config") -> Iterator[str]:
    if not config.data.train_data:
        yield "data.train_data: is empty. Set it to a run, or to conversations."
    if config.trainer.teacher.is_set:
        yield "trainer.teacher: sft has no use for it. Remove its keys, or distil with `train`."
    if config.trainer.critic.model.path:
        yield "trainer.critic: sft has no use for it. Set trainer.algorithm.advantage_estimator=grpo."
    if config.generator.endpoint.base_url:
        yield _NO_ENDPOINT
    yield from in_sizes(config)


def in_evaluation(config: "Config") -> Iterator[str]:
    if not config.data.val_data:
        yield "data.val_data: is empty. Set it to a folder of tasks."


def in_sizes(config: "Config") -> Iterator[str]:
    trainer, placement, batch = config.trainer, config.trainer.placement, config.trainer.train_batch_size
    for role in ("policy", "critic"):
        if (size := getattr(trainer, f"{role}_mini_batch_size")) and batch % size:
            yield f"trainer.{role}_mini_batch_size: {size} must divide train_batch_size ({batch}). Change either."
        if (shards := getattr(trainer, role).fsdp_config.fsdp_size) > 0 and placement.world_size % shards:
            yield (
                f"trainer.{role}.fsdp_config.fsdp_size: {shards} must divide the trainer's {placement.world_size} "
                "rank(s). Change it, or set it to -1."
            )
    for role, model in (("ref", "reference"), ("critic", "critic")):
        for name in ("num_nodes", "num_gpus_per_node"):
            own, policy = getattr(placement, f"{role}_{name}"), getattr(placement, f"policy_{name}")
            if own not in (None, policy):
                yield (
                    f"trainer.placement.{role}_{name}: {own} cannot be honoured: the {model} is sharded beside "
                    f"the policy, whose policy_{name} is {policy}. Remove the key."
                )
