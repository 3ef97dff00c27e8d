"""Runs a transformers model over a pack, without ever holding the logits of a whole sequence."""

from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from skyrl_agent.models.architectures import PLAIN_DECODERS, head_width
from skyrl_agent.training.backends.pytorch.attention import PrefixStates, mask_arguments, use_tree_attention
from skyrl_agent.training.backends.pytorch.sharding import Mesh
from skyrl_agent.training.packing import Pack, PassCost

_LOGITS_PER_CHUNK = 2**26  # 256 MB in float32
_LOGITS_PER_ENTROPY = 2**22

type OnEntropy = Callable[[Tensor], None] | None
"""Is given the entropy at each target, with no gradient: once for each chunk of targets."""


class LogprobModule(nn.Module):
    """Gives the log-probability of each of a pack's targets."""

    def __init__(self, model: Any, device: torch.device, *, uses_trees: bool, bf16: bool) -> None:
        super().__init__()
        self.model = model
        self._device = device
        self._bf16 = bf16
        if uses_trees:
            use_tree_attention(model)

    def forward(self, pack: Pack, temperature: float, prefix: PrefixStates | None, on_entropy: OnEntropy) -> Tensor:
        device = self._device
        targets = pack.targets.to(device)
        rows, row_of_target = pack.rows.to(device).unique(return_inverse=True)
        with self._autocast():
            if self.model.config.model_type not in PLAIN_DECODERS:
                logits = self._own_logits(pack.token_ids.to(device)[None], rows)
                return _select_logprobs(logits, row_of_target, targets, temperature, on_entropy)
            states, weight = self._hidden_states(pack, prefix)[rows], self.model.get_output_embeddings().weight
            return _head_logprobs(states, weight, row_of_target, targets, temperature, on_entropy)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16)

    def _hidden_states(self, pack: Pack, prefix: PrefixStates | None) -> Any:
        """Returns the last layer's states for each row. The first pack on a shared prefix computes that too."""
        device, body = self._device, self.model.base_model
        token_ids = pack.token_ids.to(device)[None]
        if self.model.config.model_type not in PLAIN_DECODERS:
            return body(input_ids=token_ids, use_cache=False).last_hidden_state[0]
        if pack.prefix and prefix and prefix.is_empty:
            body(input_ids=pack.prefix.token_ids.to(device)[None], use_cache=False, record_prefix=prefix)
        return body(
            input_ids=token_ids,
            position_ids=pack.positions.to(device)[None],
            use_cache=False,
            continue_prefix=prefix,
            **mask_arguments(pack, device, self.model.config),
        ).last_hidden_state[0]

    def _own_logits(self, token_ids: Tensor, rows: Tensor) -> Any:
        """Asks the model itself for logits, since only it knows whether it scales or caps them."""
        if "logits_to_keep" in signature(self.model.forward).parameters:
            return self.model(input_ids=token_ids, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(input_ids=token_ids, use_cache=False).logits[0, rows]


class ValueModule(LogprobModule):
    """Gives the value of the context just before each target: a model's body under a value head."""

    def __init__(self, model: Any, device: torch.device, *, uses_trees: bool, bf16: bool) -> None:
        super().__init__(model, device, uses_trees=uses_trees, bf16=bf16)
        self.model = model.model if model.base_model is model else model.base_model  # Llama 4 names no body
        # Zeros are the same on every rank, and add no noise to the first advantages.
        self.value_head = nn.Parameter(torch.zeros(model.get_output_embeddings().weight.shape[1]))

    @override
    def forward(self, pack: Pack, temperature: float, prefix: PrefixStates | None, on_entropy: OnEntropy) -> Tensor:
        with self._autocast():
            states: Tensor = self._hidden_states(pack, prefix)[pack.rows.to(self._device)]
        return states.float() @ self.value_head.float()


def pass_cost(model: Any, mesh: Mesh) -> PassCost:
    """Estimates what passes through `model` cost, for the packer."""
    # Whatever its length, a pass reads every weight and adds to every gradient.
    overhead = 512 if mesh.device.type == "cuda" else 64
    sizes = model.config
    if sizes.model_type not in PLAIN_DECODERS:
        return PassCost(overhead=overhead)
    weights = sum(parameter.numel() for parameter in model.base_model.layers[0].parameters())
    attention = 2 * sizes.num_attention_heads * head_width(sizes)
    # Ranks must make their passes in step, which a shared prefix's own pass would upset.
    cached_tokens = 1024 if mesh.device.type == "cpu" and not mesh.is_distributed else None
    return PassCost(weights / attention, overhead, cached_tokens)


def _head_logprobs(
    states: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float, on_entropy: OnEntropy = None
) -> Tensor:
    """Returns the log-probability of each target, at its row of `states`."""
    if len(states) * len(weight) <= _LOGITS_PER_CHUNK // 2:  # small enough to keep for the backward pass
        return _select_logprobs(linear(states, weight), rows, targets, temperature, on_entropy)
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    logprobs: Tensor = _ChunkedHead.apply(states.to(dtype), weight, rows, targets, temperature, on_entropy)
    return logprobs


def _select_logprobs(
    logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, on_entropy: OnEntropy = None
) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(dim=-1)
    if on_entropy:
        parts = logprobs.detach().split(max(1, _LOGITS_PER_ENTROPY // logprobs.shape[1]))
        # nansum, since a token that a model rules out gives 0 times infinity.
        on_entropy(-torch.cat([part.exp().mul_(part).nansum(dim=-1) for part in parts])[rows])
    return logprobs[rows, targets]


class _ChunkedHead(torch.autograd.Function):
    """Makes each chunk's logits again in the backward pass, and sums the head's gradient in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        on_entropy: OnEntropy,
    ) -> Tensor:
        ctx.save_for_backward(states, weight, rows, targets)
        ctx.temperature = temperature
        weight = weight.to(states.dtype)
        logprobs = torch.empty(len(rows), device=states.device)
        for chunk, chosen in _chunks(states, weight, rows):
            logits = linear(states[chunk], weight)
            logprobs[chosen] = _select_logprobs(
                logits, rows[chosen] - chunk.start, targets[chosen], temperature, on_entropy
            )
        return logprobs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, stored_weight, rows, targets = ctx.saved_tensors
        weight = stored_weight.to(states.dtype)
        states_gradient = torch.empty_like(states)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for chunk, chosen in _chunks(states, weight, rows):
            local_rows, incoming = rows[chosen] - chunk.start, gradients[0][chosen] / ctx.temperature
            # d log p(target) / d logits is one-hot(target) minus the probabilities.
            gradient = linear(states[chunk], weight).float().div_(ctx.temperature).softmax(dim=-1)
            gradient *= -incoming.new_zeros(len(gradient)).index_add_(0, local_rows, incoming)[:, None]
            gradient = gradient.index_put_((local_rows, targets[chosen]), incoming, accumulate=True).to(states.dtype)
            states_gradient[chunk] = gradient @ weight
            if weight_gradient is not None:
                weight_gradient += gradient.T @ states[chunk]
        return states_gradient, weight_gradient, None, None, None, None


def _chunks(states: Tensor, weight: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _LOGITS_PER_CHUNK // len(weight))
    for start in range(0, len(states), size):
        yield slice(start, start + size), ((start <= rows) & (rows < start + size)).nonzero()[:, 0]
