"""The items and tools of a request to OpenAI's Responses, as chat messages and chat tools."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from skyrl_agent.episode import Message
from skyrl_agent.gateway.messages import InvalidRequestError
from skyrl_agent.gateway.sent import Sent
from skyrl_agent.gateway.wire import Json, function_tool, reading, unservable_tool

# A custom tool takes free text. Models call only functions, so it is offered as one with this sole argument.
FREE_TEXT = "input"
_FREE_TEXT_SCHEMA = {"type": "object", "properties": {FREE_TEXT: {"type": "string"}}, "required": [FREE_TEXT]}


@dataclass(frozen=True)
class OfferedTool:
    as_function: Json
    takes_free_text: bool
    names: Json
    """What the harness knows it by: `name`, and `namespace` if it is in one."""


def offered_tools(tools: Sequence[Json]) -> dict[str, OfferedTool]:
    """By the name that the model calls."""
    offered = {}
    for index, entry in enumerate(tools):
        with reading(f"tools.{index}"):
            is_group = entry["type"] == "namespace"
            for tool in entry["tools"] if is_group else [entry]:
                if tool["type"] not in ("function", "custom"):
                    raise unservable_tool(tool["type"])
                names = {"name": tool["name"]} | ({"namespace": entry["name"]} if is_group else {})
                name = _called_name(names)
                offered[name] = OfferedTool(_as_function(name, tool), tool["type"] == "custom", names)
    return offered


def with_items(earlier: Sequence[Message], items: Sequence[Json], sent: Sent) -> list[Message]:
    messages = list(earlier)
    for index, given in enumerate(items):
        with reading(f"input.{index}"):
            is_reference = given.get("type") == "item_reference" or given.keys() == {"id"}
            message = _message(sent.item(given["id"]) if is_reference else given, sent)
            if len(messages) > len(earlier) and _are_one_reply(messages[-1], message):
                calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
                message = messages.pop() | message | {"tool_calls": calls}
            messages.append(message)
    return messages


def _called_name(names: Json) -> str:
    return "__".join(filter(None, [names.get("namespace"), names["name"]]))


def _as_function(name: str, tool: Json) -> Json:
    if tool["type"] == "function":
        return function_tool(name, tool.get("description"), tool.get("parameters"))
    grammar = (tool.get("format") or {}).get("definition")
    parts = [tool.get("description"), grammar and f"`{FREE_TEXT}` must follow this grammar:\n{grammar}"]
    return function_tool(name, "\n\n".join(filter(None, parts)) or None, _FREE_TEXT_SCHEMA)


def _message(item: Json, sent: Sent) -> Message:
    match kind := item.get("type") or "message":
        case "message":
            return {"role": item["role"], "content": _text(item["content"])}
        case "reasoning":
            return {"role": "assistant", "reasoning_content": _text(item.get("content") or item.get("summary") or "")}
        case "function_call":
            return _call(item, item["arguments"])
        case "custom_tool_call":
            return _call(item, sent.arguments(item["call_id"], json.dumps({FREE_TEXT: item["input"]})))
        case "function_call_output" | "custom_tool_call_output":
            return {"role": "tool", "content": _text(item["output"]), "tool_call_id": item["call_id"]}
    raise InvalidRequestError(f"items of type {kind!r} are not supported")


def _call(item: Json, arguments: str) -> Message:
    function = {"name": _called_name(item), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": item["call_id"], "function": function}]}


def _are_one_reply(start: Message, part: Message) -> bool:
    """A reply is a run of items: at most one of reasoning, at most one of text, and its calls."""
    return start["role"] == part["role"] == "assistant" and start.keys() & part.keys() <= {"role", "tool_calls"}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.get("text") is None:
            raise InvalidRequestError(f"content must be text; parts of type {part.get('type')!r} are not supported")
    return "".join(part["text"] for part in content)
