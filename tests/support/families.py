"""Each model family's real chat template, from `trl`, on a small tokenizer with that family's own added tokens.

The replies are written out here in each family's form, apart from both the templates and the code under test.
"""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import distribution

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from skyrl_agent.models.chat_template import ChatTemplate

PROPERTIES = {
    "command": {"type": "string", "description": "What."},
    "limit": {"type": "integer", "description": "How."},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["command"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Runs it.", "parameters": SCHEMA}}
    for name in ("bash", "search")
]


@dataclass(frozen=True)
class Turn:
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()
    """Each a name and its arguments."""
    follows_results: bool = False


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(template, special, tags=(), eos=None, bos=None, scheme=None):
    """A byte-level tokenizer, or a SentencePiece one that puts a space before the `first` text, or `always`."""
    if scheme:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, *string.punctuation, "▁a"]
        core = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (scheme != "never"))
    else:
        core = Tokenizer(models.BPE({t: i for i, t in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, bos_token=bos, chat_template=template)


@dataclass(frozen=True, eq=False)
class Family:
    template_name: str
    special: str
    tags: str
    """The added tokens that are not special."""
    listed_stops: str
    """What the model's files list, with the tokenizer's EOS first."""
    write: Callable[[Turn], str]
    """Gives a reply as the model samples it, with its end of turn."""
    vllm_parsers: tuple = (None, None)
    """vLLM's names for its tool parser and its reasoning parser."""
    reasons: bool = False
    bos: str | None = None
    scheme: str | None = None
    variables: dict = field(default_factory=dict)

    @property
    def tokenizer(self):
        tokens = tuple(self.special.split()), tuple(self.tags.split())
        eos = self.listed_stops.split()[0]
        return tokenizer_for(real_template(self.template_name), *tokens, eos, self.bos, self.scheme)

    @cache  # noqa: B019, since a family lives as long as the process
    def template(self):
        stop_ids = self.tokenizer.convert_tokens_to_ids(self.listed_stops.split())
        return ChatTemplate(self.tokenizer, stop_ids, self.variables)

    def ids(self, text):
        """The ids of sampled text, before which SentencePiece puts no space."""
        return self.tokenizer.encode(self.special.split()[0] + text, add_special_tokens=False)[1:]


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _hermes(turn, end="<|im_end|>"):
    calls = [f"<tool_call>\n{_json({'name': name, 'arguments': values})}\n</tool_call>" for name, values in turn.calls]
    thought = f"<think>\n{turn.reasoning}\n</think>\n\n" if turn.reasoning else ""
    return thought + "\n".join(filter(None, [turn.text, *calls])) + end


def _xml(turn):
    calls = "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>\n{_raw(value)}\n</parameter>\n" for key, value in values.items())
        + "</function>\n</tool_call>"
        for name, values in turn.calls
    )
    thought = f"{turn.reasoning}\n</think>\n\n" if turn.reasoning else ""
    return thought + "\n\n".join(filter(None, [turn.text, calls])) + "<|im_end|>"


def _glm(turn):
    calls = [
        f"<tool_call>{name}\n"
        + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{_raw(value)}</arg_value>\n" for key, value in values.items())
        + "</tool_call>"
        for name, values in turn.calls
    ]
    thought = f"<think>{turn.reasoning}</think>" if turn.reasoning else ""
    parts = filter(None, [thought, turn.text, *calls])
    return "".join(f"\n{part}" for part in parts) + ("<|observation|>" if calls else "<|user|>")


def _llama(turn):
    calls = "; ".join(_json({"name": name, "parameters": values}) for name, values in turn.calls)
    return "\n".join(filter(None, [turn.text, calls])) + "<|eot_id|>"


def deepseek_tokens(text):
    """Write DeepSeek's tokens, given as `{tool sep}`, with their wide bars."""
    for word in (*_DEEPSEEK_SPECIAL, *_DEEPSEEK_TAGS):
        text = text.replace(f"{{{word}}}", f"<\uff5c{word.replace(' ', '▁')}\uff5c>")
    return text


def _deepseek(turn, call="{tool call begin}function{tool sep}%s\n```json\n%s\n```{tool call end}", between="\n"):
    calls = between.join(call % (name, _json(values)) for name, values in turn.calls)
    thought = "<think>\n" * turn.follows_results + f"{turn.reasoning}\n</think>\n\n" if turn.reasoning else ""
    calls = calls and f"{{tool calls begin}}{calls}{{tool calls end}}"
    return deepseek_tokens(f"{thought}{turn.text}{calls}{{end of sentence}}")


def _mistral_list(turn, space):
    calls = [{"name": n, "arguments": v, "id": f"call{len(_json(v)):05}"} for n, v in turn.calls]
    return (f"{turn.text}[TOOL_CALLS]{space}{_json(calls)}" if calls else space + turn.text) + "</s>"


def _mistral(turn):
    calls = "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(values)}" for name, values in turn.calls)
    return f"[THINK]{turn.reasoning}[/THINK]{turn.text}{calls}</s>"


def _harmony(turn):
    messages = [f"<|channel|>analysis<|message|>{turn.reasoning}"]
    if turn.text:
        messages.append(f"<|channel|>{'commentary' if turn.calls else 'final'}<|message|>{turn.text}")
    messages += [f" to=functions.{n}<|channel|>commentary json<|message|>{_json(v)}" for n, v in turn.calls]
    return "<|end|><|start|>assistant".join(messages) + ("<|call|>" if turn.calls else "<|return|>")


_CHATML = "<|im_start|> <|im_end|> <|endoftext|>"
_QWEN2_TAGS = "<tool_call> </tool_call> <|fim_prefix|>"
_QWEN3_TAGS = f"{_QWEN2_TAGS} <tool_response> </tool_response> <think> </think>"
_DEEPSEEK_SPECIAL = ("begin of sentence", "end of sentence")
_DEEPSEEK_TAGS = (
    *("User", "Assistant", "tool sep"),
    *(f"tool {what} {side}" for what in ("calls", "call", "outputs", "output") for side in ("begin", "end")),
)
_MISTRAL = "<s> </s> [INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"

_QWEN2 = Family("qwen2_5", _CHATML, _QWEN2_TAGS, "<|im_end|> <|endoftext|>", _hermes, ("hermes", None))
_QWEN3 = replace(_QWEN2, template_name="qwen3", tags=_QWEN3_TAGS, vllm_parsers=("hermes", "qwen3"), reasons=True)
_CODER = replace(_QWEN2, template_name="qwen3_coder", tags=_QWEN3_TAGS, write=_xml, vllm_parsers=("qwen3_coder", None))
_GLM = Family(
    "glm4moe",
    "[gMASK] <sop> <|endoftext|> <|system|> <|user|> <|assistant|> <|observation|>",
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> </arg_key> <arg_value> "
    "</arg_value> /nothink",
    "<|endoftext|> <|user|> <|observation|>",
    _glm,
    ("glm45", "glm45"),
    reasons=True,
)
_DEEPSEEK = Family(
    "deepseekv3_v3",
    deepseek_tokens("{begin of sentence} {end of sentence}"),
    deepseek_tokens(" ".join(f"{{{word}}}" for word in _DEEPSEEK_TAGS)),
    deepseek_tokens("{end of sentence}"),
    _deepseek,
    ("deepseek_v3", None),
    bos=deepseek_tokens("{begin of sentence}"),
)
_R1 = replace(
    _DEEPSEEK,
    template_name="deepseekv3",
    tags=f"{_DEEPSEEK.tags} <think> </think>",
    vllm_parsers=("deepseek_v3", "deepseek_r1"),
    reasons=True,
)
_NEMO = Family("mistral_nemo", _MISTRAL, "", "</s>", lambda turn: _mistral_list(turn, ""), ("mistral", None), bos="<s>")

FAMILIES = {
    "Qwen2.5": _QWEN2,
    "Qwen2.5 base": replace(_QWEN2, template_name="qwen2_5_base", listed_stops="<|endoftext|>"),
    "Qwen3": _QWEN3,
    "Qwen3 base": replace(_QWEN3, template_name="qwen3_v2", listed_stops="<|endoftext|>"),
    "Qwen3 without thinking": replace(
        _QWEN3, reasons=False, variables={"enable_thinking": False}, vllm_parsers=("hermes", None)
    ),
    "Qwen3-Coder": _CODER,
    "Qwen3.5": replace(_CODER, template_name="qwen3_5_think", vllm_parsers=("qwen3_coder", "qwen3"), reasons=True),
    "GLM-4.5": _GLM,
    "Llama 3.1": Family(
        "llama3_1",
        "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|eot_id|> <|python_tag|>",
        "",
        "<|eot_id|> <|end_of_text|> <|eom_id|>",
        _llama,
        ("llama3_json", None),
        bos="<|begin_of_text|>",
    ),
    "DeepSeek V3": _DEEPSEEK,
    "DeepSeek V3-0324": replace(_DEEPSEEK, template_name="deepseekv3_v4"),
    "DeepSeek V3.1": replace(
        _R1,
        template_name="deepseekv3_v5",
        write=lambda turn: _deepseek(turn, "{tool call begin}%s{tool sep}%s{tool call end}", ""),
        vllm_parsers=("deepseek_v31", None),
        reasons=False,
    ),
    "DeepSeek R1": _R1,
    # The distills keep their base model's vocabulary, which has no tokens for DeepSeek's calls.
    "R1 distill": replace(
        _R1, template_name="deepseek_r1_distill", tags=deepseek_tokens("{User} {Assistant} <think> </think>")
    ),
    "Gemma 3": Family(
        "gemma3",
        "<bos> <eos> <start_of_turn> <end_of_turn> <start_of_image>",
        "<table> </table> <unused0>",
        "<eos> <end_of_turn>",
        lambda turn: _hermes(turn, "<end_of_turn>"),
        ("hermes", None),
        bos="<bos>",
        scheme="never",
    ),
    "Mistral 7B v0.3": replace(
        _NEMO, template_name="mistral_7b_v0_3", write=lambda turn: _mistral_list(turn, " "), scheme="first"
    ),
    "Mistral Nemo": _NEMO,
    "Mistral Medium 3.5": replace(
        _NEMO,
        template_name="mistral_medium_3_5",
        special=f"{_MISTRAL} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [ARGS] [THINK] [/THINK] "
        "[MODEL_SETTINGS] [/MODEL_SETTINGS]",
        write=_mistral,
        vllm_parsers=("mistral", "mistral"),
        reasons=True,
        variables={"reasoning_effort": "high"},
    ),
    "gpt-oss": Family(
        "gptoss",
        "<|startoftext|> <|endoftext|> <|return|> <|constrain|> <|channel|> <|start|> <|end|> <|message|> <|call|>",
        "",
        "<|return|> <|endoftext|>",  # as first published, without <|call|>
        _harmony,
        ("openai", "openai_gptoss"),
        reasons=True,
    ),
    "SmolLM2": replace(_QWEN2, template_name="smollm2", tags="", listed_stops="<|im_end|>"),
}


def turns_for(family, *, is_plain=False):
    """Four turns with reasoning and parallel calls. A plain episode has one call a turn, and no text beside it."""
    first = (("bash", {"command": "ls -l 'é'\n  x", "limit": 3}), ("search", {"command": "75001"}))
    turns = [
        Turn("Look first.", "" if is_plain else "I will look.", first[: 1 if is_plain else 2]),
        Turn("Then read.", "", (("bash", {"command": 'cat "a"'}),), follows_results=True),
        Turn("That is all.", "It is 4.", follows_results=True),
        Turn("Say so.", "Yes."),
    ]
    return [turn if family.reasons else replace(turn, reasoning="") for turn in turns]
