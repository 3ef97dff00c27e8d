"""Why episodes did not pass, with messages that differ only in their details taken together."""

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_agent.episode import PASSING_REWARD
from skyrl_agent.viewer.files import Row

_DETAILS = (
    (r"(?s)\n.*", ""),
    (r"[\w.-]+__[0-9A-Za-z]{7,}", "…"),  # the name of a Harbor trial
    (r"\b[0-9a-f]{8}[0-9a-f-]*\b", "…"),
    (r"\d+\.\d[\d.]*(:\d+)?|\d{4,}", "…"),  # a short whole number, such as a status, is part of the cause
)
_LONGEST = 200
_MOST = 200


def causes_of(table: pa.Table) -> pa.ChunkedArray:
    """For each episode, "kind: detail". Null for a clean pass."""
    error, has_passed = _plain(table["error"]), pc.greater_equal(table["reward"], PASSING_REWARD)
    nothing = pa.scalar(None, pa.string())
    return pc.coalesce(
        pc.if_else(pc.is_null(table["reward"]), _of_kind("failed", pc.fill_null(error, "no message")), nothing),
        _of_kind("tampered", _plain(table["tampering"])),
        _of_kind("wrecked", error),
        pc.if_else(has_passed, nothing, _of_kind("truncated", table["limit"])),
        pc.if_else(has_passed, nothing, "wrong: the agent stopped, and the reward was below 1"),
    )


def failures(table: pa.Table) -> Row:
    """The commonest causes first."""
    table = table.append_column("cause", causes_of(table))
    table = table.filter(pc.is_valid(table["cause"]))
    measures = [("cause", "count"), ("task_id", "count_distinct"), ("step", "min"), ("step", "max")]
    found = table.group_by("cause").aggregate(measures).sort_by([("cause_count", "descending"), ("cause", "ascending")])
    names = {"cause_count": "episodes", "task_id_count_distinct": "tasks", "step_min": "first", "step_max": "last"}
    return {"total": len(found), "causes": found.slice(0, _MOST).rename_columns(names).to_pylist()}


def _plain(messages: pa.ChunkedArray) -> pa.ChunkedArray:
    messages = pc.utf8_slice_codeunits(pc.utf8_ltrim_whitespace(messages), 0, _LONGEST)
    for pattern, replacement in _DETAILS:
        messages = pc.replace_substring_regex(messages, pattern, replacement)
    return messages


def _of_kind(kind: str, details: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(kind, details, ": ")
