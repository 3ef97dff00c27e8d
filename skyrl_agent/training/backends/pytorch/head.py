"""Turns the last layer's states into log-probabilities, without ever holding the logits of a whole sequence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from skyrl_agent.models.architectures import LogitTransform
from skyrl_agent.models.layers import transformed

_LOGITS_PER_CHUNK = 2**26  # 256 MB in float32
_LOGITS_PER_ENTROPY = 2**22

type OnEntropy = Callable[[Tensor], None] | None
"""Is given entropies, with no gradient."""


@dataclass(frozen=True)
class Softmax:
    """Says how the head's output becomes a distribution. `on_entropy` gets each row's entropy, a chunk at a time."""

    transform: LogitTransform
    temperature: float
    on_entropy: OnEntropy = None

    def logprobs(self, outputs: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """Returns the log-probability of each token, at its row of `outputs`."""
        logprobs = (transformed(outputs, self.transform).float() / self.temperature).log_softmax(dim=-1)
        if self.on_entropy:
            parts = logprobs.detach().split(max(1, _LOGITS_PER_ENTROPY // logprobs.shape[1]))
            # nansum, since a token that a model rules out gives 0 times infinity.
            self.on_entropy(-torch.cat([part.exp().mul_(part).nansum(dim=-1) for part in parts]))
        return logprobs[rows, tokens]

    def gradient(self, outputs: Tensor, rows: Tensor, tokens: Tensor, incoming: Tensor) -> Tensor:
        """Returns the gradient of `outputs` from that of `logprobs`. It overwrites `outputs`."""
        logits, incoming = transformed(outputs, self.transform).float(), incoming / self.temperature
        cap = self.transform.cap
        slope = None if cap is None else (logits / cap).square_().neg_().add_(1)
        # d log p(token) / d logits is one-hot(token) minus the probabilities.
        gradient = logits.div_(self.temperature).softmax(dim=-1)
        incoming = incoming * self.transform.scale
        gradient *= -incoming.new_zeros(len(gradient)).index_add_(0, rows, incoming)[:, None]
        gradient.index_put_((rows, tokens), incoming, accumulate=True)
        return gradient if slope is None else gradient.mul_(slope)


def head_logprobs(states: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, softmax: Softmax) -> Tensor:
    """Returns the log-probability of each token, at its row of `states`."""
    if len(states) * len(weight) <= _LOGITS_PER_CHUNK // 2:  # small enough to keep for the backward pass
        return softmax.logprobs(linear(states, weight), rows, tokens)
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    logprobs: Tensor = _ChunkedHead.apply(states.to(dtype), weight, rows, tokens, softmax)
    return logprobs


def renormalised(logprobs: Tensor, kept: Tensor, owners: Tensor) -> Tensor:
    """Returns each target's log-probability among its kept tokens alone, if it has any.

    `kept` has those tokens' log-probabilities, and `owners` the target that each belongs to.
    """
    highest = torch.zeros_like(logprobs).scatter_reduce(0, owners, kept.detach(), "amax", include_self=False)
    sums = torch.ones_like(logprobs).index_fill(0, owners, 0).index_add(0, owners, (kept - highest[owners]).exp())
    return logprobs - highest - sums.log()


class _ChunkedHead(torch.autograd.Function):
    """Makes each chunk's logits again in the backward pass, and sums the head's gradient in float32."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, softmax: Softmax) -> Tensor:
        ctx.save_for_backward(states, weight, rows, tokens)
        ctx.softmax = softmax
        weight = weight.to(states.dtype)
        logprobs = torch.empty(len(rows), device=states.device)
        for chunk, chosen in _chunks(states, weight, rows):
            outputs = linear(states[chunk], weight)
            logprobs[chosen] = softmax.logprobs(outputs, rows[chosen] - chunk.start, tokens[chosen])
        return logprobs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, stored_weight, rows, tokens = ctx.saved_tensors
        weight = stored_weight.to(states.dtype)
        states_gradient = torch.empty_like(states)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for chunk, chosen in _chunks(states, weight, rows):
            gradient = ctx.softmax.gradient(
                linear(states[chunk], weight), rows[chosen] - chunk.start, tokens[chosen], gradients[0][chosen]
            ).to(states.dtype)
            states_gradient[chunk] = gradient @ weight
            if weight_gradient is not None:
                weight_gradient += gradient.T @ states[chunk]
        return states_gradient, weight_gradient, None, None, None


def _chunks(states: Tensor, weight: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _LOGITS_PER_CHUNK // len(weight))
    for start in range(0, len(states), size):
        yield slice(start, start + size), ((start <= rows) & (rows < start + size)).nonzero()[:, 0]
