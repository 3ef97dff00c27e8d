"""Lists the model families that take the fast paths. A new family is added here.

Any causal language model that transformers loads trains and samples without being listed, one flat sequence at a time.
To give a family more:

1. Shared prefixes, in training and in the embedded engine: add its `model_type` to `PLAIN_DECODERS`.
2. The faster forward pass on a CPU: add it to `FUSED_DECODERS` too.
3. Its own form of tool calls or reasoning: teach it to `parse_reply` in `messages.py`. `ChatTemplate` uses a model's
   own form whenever that function reads it back, and otherwise describes the tools as text.

The tests take their cases from the two sets, and compare each family with a plain forward pass of transformers.
"""

from dataclasses import dataclass
from typing import Any

PLAIN_DECODERS = frozenset(
    {"gemma", "llama", "mistral", "mixtral", "olmo2", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"}
)
"""Families that mix tokens only by softmax attention, take positions from `position_ids`, and whose logits are
`lm_head(hidden)`. Any other may have a recurrence, ALiBi or scaled logits."""

FUSED_DECODERS = frozenset({"llama", "mistral", "qwen2", "qwen3"})
"""Plain decoders whose layers differ from Llama's only in biases and in the norms of queries and keys."""

_BATCH_ROPES = ("dynamic", "longrope")  # these change their frequencies with the longest position in the batch


@dataclass(frozen=True)
class Packing:
    """Says how the trainer packs a model's sequences. As text, it is a phrase for the user."""

    uses_trees: bool
    reason: str

    def __str__(self) -> str:
        return f"{'prefix trees' if self.uses_trees else 'flat sequences'}, since {self.reason}"


def packing_for(config: Any, max_seq_len: int) -> Packing:
    """Choose prefix trees if attending to its ancestors there gives each token what its own flat sequence would."""
    sizes = config.get_text_config()
    window = getattr(sizes, "sliding_window", None)
    rope = (getattr(sizes, "rope_parameters", None) or {}).get("rope_type", "default")
    if config.model_type not in PLAIN_DECODERS:
        return Packing(False, f"{config.model_type} is not a listed architecture")
    if window and window < max_seq_len:
        return Packing(False, "its sliding window is shorter than the context")
    if rope in _BATCH_ROPES:
        return Packing(False, f"its {rope} RoPE changes with the longest sequence in a pass")
    return Packing(True, "it mixes tokens only by softmax attention")


def shares_prefixes(config: Any, max_seq_len: int) -> bool:
    return packing_for(config, max_seq_len).uses_trees


def has_fused_pass(config: Any) -> bool:
    """Say whether the embedded engine may run its own forward pass in place of the model's."""
    return config.model_type in FUSED_DECODERS and not getattr(config, "quantization_config", None)


def head_width(sizes: Any) -> int:
    return int(getattr(sizes, "head_dim", None) or sizes.hidden_size // sizes.num_attention_heads)
