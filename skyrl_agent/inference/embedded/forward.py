"""Runs one forward pass for sampling, with the model's own code or a leaner copy of it on a CPU."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from skyrl_agent.inference.embedded.attention import AttentionPlan, use_pooled_attention
from skyrl_agent.models.architectures import LogitTransform, has_fused_pass, logit_transform, sliding_window
from skyrl_agent.models.layers import text_decoder, transformed
from skyrl_agent.models.weights import AdapterShape

_WIDTHS = (96, 64, 32, 16)


type ForwardPass = Callable[[Tensor, Tensor, AttentionPlan, list[int]], Tensor]

_CACHED_ROWS = 256  # the activations of more would not stay in the processor's cache


def create_forward_pass(model: PreTrainedModel) -> ForwardPass:
    """Choose the forward pass for `model`, which is of no other use afterwards."""
    if model.device.type == "cpu" and model.dtype == torch.float32 and has_fused_pass(model.config):
        return _FusedPass(model)
    use_pooled_attention(text_decoder(model))
    return partial(_own_pass, model)


def add_adapter(model: nn.Module, shape: AdapterShape) -> set[str]:
    """Give the model a LoRA adapter of zeros. Returns the names of its parameters, as a sync sends them."""
    for name in shape.layers:
        layer: Any = model.get_submodule(name)
        outputs, inputs = layer.weight.shape
        layer.lora_A = nn.ParameterDict({"weight": layer.weight.new_zeros(shape.rank, inputs)})
        layer.lora_B = nn.ParameterDict({"weight": layer.weight.new_zeros(outputs, shape.rank)})
        layer.forward = partial(_adapted, layer)
    return {f"{name}.lora_{matrix}.weight" for name in shape.layers for matrix in "AB"}


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """Add the adapter's output inside the product. Added to a result in bfloat16, a small one would change nothing."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = torch.addmm(_adapter_output(layer, rows), rows, layer.weight.T).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


def _adapter_output(layer: Any, inputs: Tensor) -> Tensor:
    return torch.mm(inputs @ layer.lora_A.weight.T, layer.lora_B.weight.T)


def _own_pass(
    model: PreTrainedModel, token_ids: Tensor, positions: Tensor, step: AttentionPlan, wanted: list[int]
) -> Tensor:
    output = text_decoder(model)(
        input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attention_plan=step
    )
    outputs = model.get_output_embeddings()(output.last_hidden_state[0, wanted])
    return transformed(outputs, logit_transform(model.config) or LogitTransform())


class _FusedPass:
    def __init__(self, model: PreTrainedModel) -> None:
        self._base = model.base_model
        self._layers = [_FusedLayer(layer, model.config) for layer in self._base.layers]
        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        self._head = Panels(head)
        self._embed = self._head.weights_of if embeddings.weight is head.weight else embeddings

    def __call__(self, token_ids: Tensor, positions: Tensor, step: AttentionPlan, wanted: list[int]) -> Tensor:
        hidden = self._embed(token_ids).contiguous()
        cos, sin = (angles[0, :, None] for angles in self._base.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # leaves only a swap of halves to each layer
        for layer in self._layers:
            attended = layer.attend(hidden, cos, sin, step)
            if layer is self._layers[-1]:  # its keys and values are stored, and nothing else reads the other rows
                hidden, attended = hidden[wanted], attended[wanted]
            for start in range(0, len(hidden), _CACHED_ROWS):
                layer.update(hidden[start : start + _CACHED_ROWS], attended[start : start + _CACHED_ROWS])
        return self._head(_normed(hidden, self._base.norm)).flatten(1)


class _FusedLayer:
    def __init__(self, layer: Any, sizes: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._index, self._scaling, self._width = attention.layer_idx, attention.scaling, attention.head_dim
        self._window = sliding_window(sizes, self._index)
        self._heads, self._key_heads = sizes.num_attention_heads, sizes.num_key_value_heads
        self._attention_norm, self._mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self._query_key_value = Panels(attention.q_proj, attention.k_proj, attention.v_proj)
        self._output = Panels(attention.o_proj)
        self._gate_up = Panels(mlp.gate_proj, mlp.up_proj)
        self._down = Panels(mlp.down_proj)
        self._activation = mlp.act_fn

    def attend(self, hidden: Tensor, cos: Tensor, sin: Tensor, step: AttentionPlan) -> Tensor:
        states = self._query_key_value(_normed(hidden, self._attention_norm)).reshape(len(hidden), -1, self._width)
        turning, value = states.tensor_split([-self._key_heads], dim=1)
        query, key = turning.tensor_split([self._heads], dim=1)
        for heads, norm in zip((query, key), self._head_norms, strict=False):
            heads.copy_(_normed(heads, norm))
        swapped = turning.roll(self._width // 2, dims=-1)
        turning.mul_(cos).addcmul_(swapped, sin)
        return step.attend(self._index, query, key, value, self._scaling, self._window).flatten(1)

    def update(self, hidden: Tensor, attended: Tensor) -> None:
        _add(hidden, self._output(attended))
        gate, up = self._gate_up(_normed(hidden, self._mlp_norm)).chunk(2, dim=1)
        gated = torch.mul(self._activation(gate), up, out=up.new_empty(up.shape))
        _add(hidden, self._down(gated.flatten(1)))


def panel_width(*linears: nn.Linear) -> int:
    common = math.gcd(*(linear.out_features for linear in linears))
    return next((width for width in _WIDTHS if common % width == 0), common)


class Panels:
    """Layers with one input, as one batched product. A thread streams whole panels: a few outputs' weights, transposed.

    The layers' parameters become views of it, so no weight is held twice and `copy_weight` still updates them. Their
    own `forward` no longer works.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        width = panel_width(*linears)
        counts = [linear.out_features // width for linear in linears]
        self._weight = linears[0].weight.new_empty(sum(counts), linears[0].in_features, width)
        self._bias = None if linears[0].bias is None else self._weight.new_empty(sum(counts), 1, width)
        for linear, panels in zip(linears, self._weight.split(counts), strict=True):
            copy_weight(panels.mT, linear.weight.data)
            linear.weight.data = panels.mT
        ranges = zip(linears, pairwise(accumulate(counts, initial=0)), strict=True)
        self._adapted = [(linear, slice(*ends)) for linear, ends in ranges if hasattr(linear, "lora_A")]
        if self._bias is not None:
            for linear, bias in zip(linears, self._bias.split(counts), strict=True):
                linear.bias.data = bias.view(-1).copy_(linear.bias.data)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply the layers, from [row, input] to [row, panel, output], which is not contiguous."""
        outputs = torch.bmm(inputs.expand(len(self._weight), -1, -1), self._weight)
        for linear, panels in self._adapted:
            outputs[panels] += _adapter_output(linear, inputs).unflatten(1, (-1, outputs.shape[2])).transpose(0, 1)
        return (outputs if self._bias is None else outputs.add_(self._bias)).transpose(0, 1)

    def weights_of(self, outputs: Tensor) -> Tensor:
        """Rows of the original matrix: the embeddings, if these are tied to it."""
        width = self._weight.shape[-1]
        return self._weight[outputs // width, :, outputs % width]


def copy_weight(parameter: Tensor, weight: Tensor) -> None:
    """Copy `weight` into `parameter`, whether or not that has been cut into panels."""
    parameter.copy_(weight.unflatten(0, parameter.shape[:2]) if parameter.dim() > weight.dim() else weight)


def _normed(states: Tensor, norm: Any) -> Tensor:
    return rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


def _add(hidden: Tensor, panels: Tensor) -> None:
    hidden.view(panels.shape).add_(panels)
