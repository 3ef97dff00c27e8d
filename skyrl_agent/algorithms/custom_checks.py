"""Tries a user's functions on made-up data, before a run pays for real episodes."""

import logging
from functools import partial
from typing import Any

from skyrl_agent.algorithms.config import AlgorithmConfig
from skyrl_agent.algorithms.custom import RaisedError, custom_advantages, custom_loss, custom_reward, wrong
from skyrl_agent.episode import Episode, Task, Verdict
from skyrl_agent.errors import UserError
from skyrl_agent.tokens import ROOT, TokenTree

logger = logging.getLogger(__name__)


def function_problems(config: AlgorithmConfig, task: Task | None, group_size: int) -> list[str]:
    rewards = [float(index % 2) for index in range(group_size)]
    episodes = [_made_up(task or Task("trial", "trial", "Say hello."), reward) for reward in rewards]
    checks: list[tuple[bool, partial[Any]]] = [
        (config.has_custom_estimator, partial(custom_advantages, rewards, episodes, config)),
        (bool(config.reward_shaping), partial(custom_reward, rewards[-1], episodes[-1], config)),
        (config.has_custom_loss, partial(_try_loss, config)),
    ]
    problems = []
    for check in (check for is_used, check in checks if is_used):
        try:
            check()
        except UserError as error:
            could_be_the_data = isinstance(error, RaisedError) and isinstance(error.__cause__, LookupError | ValueError)
            if could_be_the_data and check.func is not _try_loss:
                logger.warning("%s It was tried on a made-up episode, so the run goes on.", error)
            else:
                problems.append(str(error))
    return problems


def _made_up(task: Task, reward: float) -> Episode:
    tree = TokenTree()
    tree.add_sampled(tree.insert(ROOT, [1, 2, 3]), [4, 5], [-1.0, -0.5], [0, 0])
    messages = [{"role": "user", "content": task.instruction}, {"role": "assistant", "content": "Hello."}]
    return Episode("trial", task, Verdict.graded(reward), tree, messages)


def _try_loss(config: AlgorithmConfig) -> None:
    import torch

    logprobs = torch.tensor([-0.2, -1.0, -3.0, -0.6, -2.0], requires_grad=True)
    others = torch.tensor([[-0.3, -0.5, -3.1, -1.4, -2.0], [-0.25, -0.6, -3.0, -1.2, -2.1], [1, -1, 0.5, -2, 0]])

    def losses(part: slice) -> torch.Tensor:
        old, rollout, advantages = others[:, part].clone()
        return custom_loss(logprobs[part], old, rollout, advantages, config)

    whole, apart = losses(slice(None)), torch.cat([losses(slice(2)), losses(slice(2, None))])
    if not whole.isfinite().all():
        raise wrong(config, "policy_loss_type", "returned losses that are not finite. Mend it")
    if not torch.allclose(whole, apart, atol=1e-5):
        what = "mixes tokens, and a pass holds any part of any episodes. Compute each token's loss from its own values"
        raise wrong(config, "policy_loss_type", what)
