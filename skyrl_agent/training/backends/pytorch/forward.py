"""Runs a transformers model over a pack."""

from inspect import signature
from typing import Any, override

import torch
from torch import Tensor, nn

from skyrl_agent.models.architectures import LogitTransform, head_width, is_listed, logit_transform, packing_for
from skyrl_agent.models.layers import text_decoder
from skyrl_agent.training.backends.pytorch.attention import PrefixStates, tree_masks, use_tree_attention
from skyrl_agent.training.backends.pytorch.head import OnEntropy, Softmax, head_logprobs, renormalised
from skyrl_agent.training.backends.pytorch.sharding import Mesh
from skyrl_agent.training.packing import Pack, PassCost


class LogprobModule(nn.Module):
    """Gives the log-probability of each of a pack's targets."""

    def __init__(self, model: Any, device: torch.device, *, bf16: bool) -> None:
        super().__init__()
        self.model = model
        self._device = device
        self._bf16 = bf16
        self._is_listed, self._transform = is_listed(model.config), logit_transform(model.config)
        if self._is_listed:
            use_tree_attention(text_decoder(model))

    def forward(self, pack: Pack, temperature: float, prefix: PrefixStates | None, on_entropy: OnEntropy) -> Tensor:
        device, entropies = self._device, list[Tensor]()
        targets = pack.targets.to(device)
        rows, row_of_target = pack.rows.to(device).unique(return_inverse=True)
        row_of_token, tokens, owners = row_of_target, targets, None
        if pack.kept:  # the head scores the kept tokens as it does the targets, after them
            owners = torch.repeat_interleave(pack.kept.sizes.to(device))
            row_of_token = torch.cat([row_of_target, row_of_target[owners]])
            tokens = torch.cat([targets, pack.kept.token_ids.to(device)])
        softmax = Softmax(self._transform or LogitTransform(), temperature, entropies.append if on_entropy else None)
        with self._autocast():
            if self._transform:
                states, weight = self._hidden_states(pack, prefix)[rows], self.model.get_output_embeddings().weight
                logprobs = head_logprobs(states, weight, row_of_token, tokens, softmax)
            else:
                logits = self._own_logits(pack.token_ids.to(device)[None], rows)
                logprobs = softmax.logprobs(logits, row_of_token, tokens)
        if on_entropy:
            on_entropy(torch.cat(entropies)[row_of_target])
        return logprobs if owners is None else renormalised(logprobs[: len(targets)], logprobs[len(targets) :], owners)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16)

    def _hidden_states(self, pack: Pack, prefix: PrefixStates | None) -> Any:
        """Returns the last layer's states for each row. The first pack on a shared prefix computes that too."""
        device, body = self._device, text_decoder(self.model)
        token_ids = pack.token_ids.to(device)[None]
        if not self._is_listed:
            return body(input_ids=token_ids, use_cache=False).last_hidden_state[0]
        if pack.prefix and prefix and prefix.is_empty:
            body(input_ids=pack.prefix.token_ids.to(device)[None], use_cache=False, record_prefix=prefix)
        return body(
            input_ids=token_ids,
            position_ids=pack.positions.to(device)[None],
            use_cache=False,
            continue_prefix=prefix,
            tree_masks=tree_masks(pack, device, body.config),
        ).last_hidden_state[0]

    def _own_logits(self, token_ids: Tensor, rows: Tensor) -> Any:
        """Asks the model itself for logits, since only it knows whether it scales or caps them."""
        if "logits_to_keep" in signature(self.model.forward).parameters:
            return self.model(input_ids=token_ids, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(input_ids=token_ids, use_cache=False).logits[0, rows]


class ValueModule(LogprobModule):
    """Gives the value of the context just before each target: a model's body under a value head."""

    def __init__(self, model: Any, device: torch.device, *, bf16: bool) -> None:
        super().__init__(model, device, bf16=bf16)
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
    if not packing_for(model.config).uses_trees:
        return PassCost(overhead=overhead)
    sizes = model.config.get_text_config()
    weights = sum(parameter.numel() for parameter in text_decoder(model).layers[0].parameters())
    attention = 2 * sizes.num_attention_heads * head_width(sizes)
    # Ranks must make their passes in step, which a shared prefix's own pass would upset.
    cached_tokens = 1024 if mesh.device.type == "cpu" and not mesh.is_distributed else None
    return PassCost(weights / attention, overhead, cached_tokens)
