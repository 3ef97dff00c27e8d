"""The learning rate as a function of the step, so that a resumed run needs no scheduler's state."""

import math

from skyrl_agent.trainer.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, last_step: int | None) -> float:
    """Steps count from 1. Neither the first nor the last has a rate of 0, which would waste its batch."""
    warmup = config.num_warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    if not config.decays:
        return config.lr
    if last_step is None:
        raise ValueError(f"a {config.scheduler} schedule needs the run's last step")
    progress = 1.0 if step > last_step else (step - warmup - 1) / (last_step - warmup)
    return config.lr * (1 - progress if config.scheduler == "linear" else (1 + math.cos(math.pi * progress)) / 2)
