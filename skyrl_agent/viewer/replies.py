"""Picks the commands out of a conversation, in the forms that the harnesses ask for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from skyrl_agent.episode import Message
from skyrl_agent.viewer.files import Row

_TAGS = (
    ("```mswea_bash_command", "\n```"),
    ("```bash", "\n```"),
    ("```sh\n", "\n```"),
    ("<mswea_bash_command>", "</mswea_bash_command>"),
)
_DONE = re.compile(r"<task_complete>\s*true\s*</task_complete>", re.IGNORECASE)
_JSON_STARTS = 20  # braces in the prose before the object


def turns_of(messages: list[Message]) -> list[Row]:
    """Each has a role and parts: `text`, `reasoning`, `command`, `call` or `done`. A reply keeps its `raw` text."""
    turns: list[Row] = []
    for message in messages:
        role, text = str(message.get("role")), _text(message.get("content"))
        if role != "assistant":
            follows_command = bool(turns) and any(part["kind"] in ("command", "call") for part in turns[-1]["parts"])
            is_output = role == "tool" or (role == "user" and follows_command)
            turns.append({"role": "output" if is_output else role, "parts": [_part("text", text)]})
            continue
        said = _terminus_json(text) or _terminus_xml(text) or _fenced(text)
        parts = [_part("reasoning", _text(message.get("reasoning_content"))), *said]
        parts = [part for part in parts if part["text"].strip() or part["kind"] == "command"]
        parts += map(_call, message.get("tool_calls") or ())
        raw = None if said == [_part("text", text)] else text
        turns.append({"role": role, "parts": parts, "raw": raw, "was_cut": bool(message.get("was_cut"))})
    return turns


def _terminus_json(text: str) -> list[Row]:
    start = -1
    for _ in range(_JSON_STARTS):
        if (start := text.find("{", start + 1)) < 0:
            break
        try:
            reply, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        commands = reply.get("commands")
        if not isinstance(commands, list) or not all(isinstance(c, dict) and "keystrokes" in c for c in commands):
            continue
        if not commands and "analysis" not in reply:
            continue
        is_done = str(reply.get("task_complete")).lower() == "true"
        return [
            _part("text", text[:start].strip().removesuffix("```json")),
            *_terminus(reply.get("analysis"), reply.get("plan"), [c["keystrokes"] for c in commands], is_done=is_done),
            _part("text", text[end:].strip().removeprefix("```")),
        ]
    return []


def _terminus_xml(text: str) -> list[Row]:
    def inside(tag: str, within: str) -> str:
        return next((within[start:end] for start, end in _spans(within, f"<{tag}>", f"</{tag}>")), "")

    if "<commands>" not in text or not (response := inside("response", text)):
        return []
    listed = inside("commands", response)
    commands = [listed[start:end].partition(">")[2] for start, end in _spans(listed, "<keystrokes", "</keystrokes>")]
    analysis, plan = inside("analysis", response), inside("plan", response)
    return [
        _part("text", text.partition("<response>")[0]),
        *_terminus(analysis, plan, commands, is_done=bool(_DONE.search(response))),
        _part("text", text.partition("</response>")[2]),
    ]


def _terminus(analysis: Any, plan: Any, commands: list[Any], *, is_done: bool) -> list[Row]:
    return [
        _part("text", _text(analysis).strip(), "Analysis"),
        _part("text", _text(plan).strip(), "Plan"),
        *(_part("command", _text(keys).removesuffix("\n")) for keys in commands),
        *([_part("done", "Says that the task is complete")] if is_done else []),
    ]


def _fenced(text: str) -> list[Row]:
    for opening, closing in _TAGS:
        parts, position = [], 0
        for start, end in _spans(text, opening, closing):
            parts += [_part("text", text[position : start - len(opening)].strip())]
            parts += [_part("command", text[start:end].strip())]
            position = end + len(closing)
        if parts:
            return [*parts, _part("text", text[position:].strip())]
    return [_part("text", text)]


def _spans(text: str, opening: str, closing: str) -> Iterator[tuple[int, int]]:
    """A lazy regular expression would take quadratic time on a reply that repeats the opening."""
    position = 0
    while (start := text.find(opening, position)) >= 0 and (end := text.find(closing, start + len(opening))) >= 0:
        yield start + len(opening), end
        position = end + len(closing)


def _call(call: Message) -> Row:
    function = call.get("function") or {}
    name, arguments = _text(function.get("name")), _text(function.get("arguments"))
    try:
        decoded = json.loads(arguments)
    except (ValueError, RecursionError):
        decoded = None
    if isinstance(decoded, dict) and list(decoded) in (["command"], ["cmd"]):
        return _part("command", _text(next(iter(decoded.values()))), name)
    return _part("call", arguments, name)


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(_text(part["text"]) for part in value)
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _part(kind: str, text: str, label: str = "") -> Row:
    return {"kind": kind, "text": text, "label": label}
