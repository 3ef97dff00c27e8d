"""Reads tool calls in the form that each model family writes them. A new form is a row of `TOOL_FORMATS`.

A call is read from its opening mark to the end of its arguments, and only then is its closing mark expected. The
parsers of transformers and `renderers` first cut at that mark, and so lose a call whose argument holds it.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

from skyrl_agent.models.messages import decoded_arguments

type Tools = Sequence[dict[str, Any]]

_NAME = r"(?P<name>[\w.:/-]+)"
_SPACE = re.compile(r"\s*")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


class Call(NamedTuple):
    name: str
    arguments: Any
    id: Any = None
    """The one that the model wrote, in a format that has them."""


@dataclass(frozen=True)
class Spelling:
    """How to write calls where the model's template cannot."""

    call: tuple[str, str, str] | None = None
    """What comes before the name, between it and the arguments' JSON, and after that."""
    between: str = "\n"
    around: tuple[str, str] = ("", "")
    """What comes before and after all of a reply's calls."""
    prose: tuple[str, str] = ("", "")
    """What comes before and after the text that leads them."""


@dataclass(frozen=True)
class ToolFormat(ABC):
    """One form of tool call. `opening` and `closing` are regular expressions."""

    name: str
    opening: str
    closing: str = ""
    spelling: Spelling = Spelling()
    end_of_turn: str = ""
    """The token that ends a reply with calls, if it is not the usual one."""

    def parse(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        """Return the text around the calls, and the calls. A malformed call stays in the text."""
        opening, closing = re.compile(self.opening), re.compile(rf"\s*{self.closing}")
        prose: list[str] = []
        calls: list[Call] = []
        taken = position = 0
        while start := opening.search(text, position):
            found, position = self._read(text, start, tools)
            if found and (end := closing.match(text, position)):
                prose.append(text[taken : start.start()])
                calls += found
                taken = position = end.end()
        return "".join([*prose, text[taken:]]), calls

    @abstractmethod
    def _read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        """Read the calls that follow an opening mark, if any do, and say where to go on."""


@dataclass(frozen=True)
class JsonCalls(ToolFormat):
    """A JSON object that holds the name and the arguments, or a list of such objects."""

    name_key: str = "name"
    arguments_keys: tuple[str, ...] = ("arguments",)

    @override
    def _read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        value, end = json_at(text, start.end())
        calls = []
        for item in value if isinstance(value, list) else [value]:
            keys = [key for key in self.arguments_keys if key in item] if isinstance(item, dict) else []
            if not keys or not isinstance(item.get(self.name_key), str):
                return [], end
            calls.append(Call(item[self.name_key], item[keys[0]], item.get("id")))
        return calls, end


class BareJsonCalls(JsonCalls):
    """JSON with no mark around it. It is a call only if it names one of the tools, since an answer may be JSON too."""

    @override
    def _read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        calls, end = super()._read(text, start, tools)
        return calls if all(_function(tools, call.name) for call in calls) else [], max(end, start.end() + 1)


class NamedJsonCalls(ToolFormat):
    """The name in the opening mark, and then the arguments as a JSON object."""

    @override
    def _read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        value, end = json_at(text, start.end())
        return [Call(start["name"], value)] if isinstance(value, dict) else [], end


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(ToolFormat):
    """The name in the opening mark, and each argument as raw text between tags. The tool's schema gives its type."""

    argument_opening: str
    argument_closing: str

    @override
    def _read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        opening = re.compile(rf"\s*{self.argument_opening}")
        # A value may hold any tag, so it ends only where another argument or the call's end follows.
        closing = re.compile(rf"{self.argument_closing}(?=\s*(?:{self.argument_opening}|{self.closing}))")
        schemas = _mapping(_mapping(_function(tools, start["name"]).get("parameters")).get("properties"))
        arguments, position = {}, start.end()
        while key := opening.match(text, position):
            if not (end := closing.search(text, key.end())):
                return [], len(text)
            arguments[key["key"]] = _typed(text[key.end() : end.start()], schemas.get(key["key"]))
            position = end.end()
        return [Call(start["name"], arguments)], position


HERMES = JsonCalls(
    "Hermes JSON in <tool_call>",
    "<tool_call>",
    "</tool_call>",
    Spelling(('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"), prose=("", "\n")),
)
_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{word}\uff5c>".replace(" ", "\u2581")
    for word in ("calls begin", "call begin", "sep", "call end", "calls end")
)

TOOL_FORMATS: tuple[ToolFormat, ...] = (
    HERMES,
    TaggedCalls(
        "Qwen XML in <tool_call>",
        rf"<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>",
        argument_opening=r"<parameter=(?P<key>[^>\n]+)>\n?",
        argument_closing=r"\n?</parameter>",
    ),
    TaggedCalls(
        "GLM key and value tags in <tool_call>",
        rf"<tool_call>{_NAME}",
        "</tool_call>",
        argument_opening=r"<arg_key>(?P<key>[^<\n]+)</arg_key>\s*<arg_value>",
        argument_closing="</arg_value>",
    ),
    NamedJsonCalls(
        "DeepSeek V3 call tokens",
        rf"(?:{_CALLS}\s*)?{_CALL}function{_SEP}{_NAME}\s*```json",
        rf"```\s*{_CALL_END}(?:\s*{_CALLS_END})?",
        Spelling((f"{_CALL}function{_SEP}", "\n```json\n", f"\n```{_CALL_END}"), around=(_CALLS, _CALLS_END)),
    ),
    NamedJsonCalls(
        "DeepSeek V3.1 call tokens", rf"(?:{_CALLS}\s*)?{_CALL}{_NAME}{_SEP}", rf"{_CALL_END}(?:\s*{_CALLS_END})?"
    ),
    JsonCalls("Mistral JSON list after [TOOL_CALLS]", r"\[TOOL_CALLS\]"),
    NamedJsonCalls("Mistral [TOOL_CALLS] and [ARGS]", rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"),
    NamedJsonCalls(
        "Harmony messages to functions",
        rf"(?m)^to=functions\.{_NAME}<\|message\|>",  # as `HarmonyChannels` leaves them
        "(?m:$)",
        Spelling(
            between="<|end|><|start|>assistant", prose=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant")
        ),
        end_of_turn="<|call|>",
    ),
    BareJsonCalls(
        "Llama JSON",
        r"(?m)(?:<\|python_tag\|>\s*|^ *|(?<=\})[; ]*|(?<=; ))(?=\{)",
        r"(?:;\s*(?=\{)|;?\s*\Z|(?=\{))",
        Spelling(('{"name": "', '", "parameters": ', "}"), between="; ", prose=("", "\n")),
        arguments_keys=("parameters", "arguments"),
    ),
)

WITHOUT_TOOL_FORMAT = {"Gemma": "<start_of_turn>", "SmolLM2": "SmolLM", "Mistral": "[INST]", "gpt-oss": "<|channel|>"}
"""Families that get their tools as text if their template writes no calls, each by a piece of that template."""


def derived_format(text: str, call: Call) -> ToolFormat | None:
    """Derive a format from `text`, in which a template has written `call`, if that is JSON between some marks."""
    for brace in re.finditer(r"\{", text):
        value, end = json_at(text, brace.start())
        names = [key for key, item in _mapping(value).items() if item == call.name]
        arguments = tuple(key for key, item in _mapping(value).items() if item == call.arguments)
        opening, closing = text[: brace.start()].strip(), text[end:].strip()
        if opening.endswith("[") and closing.startswith("]"):
            opening, closing = opening[:-1].strip(), closing[1:].strip()
        if names and arguments and opening:
            marks = re.escape(opening), re.escape(closing)
            return JsonCalls(f"JSON after {opening!r}", *marks, name_key=names[0], arguments_keys=arguments)
    return None


def json_at(text: str, position: int) -> tuple[Any, int]:
    """Read the JSON value at `position`, after any spaces, and say where it ends. It is None if there is none."""
    start = space.end() if (space := _SPACE.match(text, position)) else position
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None, position
    return decoded_arguments(text[start:end]), end


def _typed(text: str, schema: Any) -> Any:
    """Read an argument's raw text as the type that its schema allows. With no schema, it is a string."""
    types = _types(schema) if isinstance(schema, dict) else ["string"]
    value = decoded_arguments(_PYTHON_CONSTANTS.get(text.strip(), text))
    if "string" not in types:
        return value
    is_allowed = {type(None): "null", list: "array", dict: "object"}.get(type(value), "") in types
    return value if is_allowed else text


def _types(schema: dict[str, Any]) -> list[Any]:
    named, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    types = list(named) if isinstance(named, list) else [named]
    if isinstance(schema.get("enum"), list) and any(isinstance(value, str) for value in schema["enum"]):
        types.append("string")
    return types + [name for each in (choices if isinstance(choices, list) else ()) for name in _types(_mapping(each))]


def _function(tools: Tools, name: str) -> dict[str, Any]:
    functions = (_mapping(tool.get("function", tool)) for tool in tools)
    return next((function for function in functions if function.get("name") == name), {})


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
