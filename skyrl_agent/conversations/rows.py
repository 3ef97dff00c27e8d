"""Conversations in tables: parquet, JSON Lines, or a JSON list."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from skyrl_agent.conversations.conversation import Conversation
from skyrl_agent.episode import Limit, Message, Outcome
from skyrl_agent.errors import UserError

_COLUMNS = ("messages", "conversations")
_OTHER_COLUMNS = ("system", "tools", "reward", "outcome", "limit", "tampering", "task_id", "task")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ROWS_AT_ONCE = 256


def read_parquet(path: Path) -> Iterator[Conversation]:
    try:
        with pq.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if name in (*_COLUMNS, *_OTHER_COLUMNS)]
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns or None)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield conversation_of(f"{path}, row {number}", _without_nulls(row))
    except ValueError as error:
        raise UserError(f"{path}: cannot be read as parquet ({error}). Restore it, or move it away.") from None


def read_lines(path: Path) -> Iterator[Conversation]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                origin = f"{path}, line {number}"
                yield conversation_of(origin, parsed(origin, line))


def parsed(origin: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: is not JSON ({error}). Mend or remove it.") from None


def conversation_of(origin: str, row: Any) -> Conversation:
    given = [row[name] for name in _COLUMNS if row.get(name) is not None] if isinstance(row, dict) else []
    if not given:
        raise UserError(f"{origin}: has neither `messages` nor `conversations`. Give each row one of them.")
    messages = [_message(turn) for turn in _objects(origin, "messages", given[0])]
    if row.get("system") and messages and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    if row.get("limit") == Limit.CONTEXT and messages:  # the last reply may have been cut short
        messages[-1]["weight"] = 0
    tools = _objects(origin, "tools", row.get("tools") or [])
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if row.get("outcome") == Outcome.FAILED or row.get("tampering"):
        messages = []
    return Conversation.of(
        origin, messages, tools, reward=_reward(origin, row), task=row.get("task_id") or row.get("task")
    )


def _reward(origin: str, row: dict[str, Any]) -> float | None:
    reward = row.get("reward")
    if reward is not None and not (isinstance(reward, int | float) and math.isfinite(reward)):
        raise UserError(f"{origin}: its reward is not a number. Mend it, or leave it out.")
    return reward


def _objects(origin: str, what: str, value: Any) -> list[dict[str, Any]]:
    value = parsed(f"{origin}, {what}", value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{origin}: its {what} must be a list of objects. Mend or remove it.")
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(turn: dict[str, Any]) -> Message:
    role, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
    if role == "function_call":
        return turn | {"role": "assistant", "content": f"<tool_call>\n{content}\n</tool_call>"}
    reasoning = turn.get("reasoning_content") or turn.get("reasoning")
    return turn | {"role": _SHAREGPT_ROLES.get(str(role), role), "content": content, "reasoning_content": reasoning}
