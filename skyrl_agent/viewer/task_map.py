"""Pass rates by task and step: a page of tasks, over a bounded number of columns."""

import math

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_agent.episode import PASSING_REWARD
from skyrl_agent.viewer.files import Row
from skyrl_agent.viewer.selection import Query, matching, page_of

_MOST_COLUMNS = 40
_ORDERS = {
    "lowest": [("rate", "ascending")],
    "highest": [("rate", "descending")],
    "failed": [("failed", "descending")],
    "tampered": [("tampered", "descending")],
}


def task_map(table: pa.Table, query: Query) -> Row:
    """A failed episode is counted apart, and is in no rate."""
    phase = query.get("phase") or ("train" if pc.any(pc.equal(table["phase"], "train")).as_py() else "eval")
    table = matching(table, {**query, "phase": phase})
    steps = sorted(pc.unique(table["step"]).to_pylist())
    width = max(1, math.ceil(len(steps) / _MOST_COLUMNS))
    columns = [steps[start : start + width] for start in range(0, len(steps), width)]
    marks = pa.table(
        {
            "task_id": table["task_id"],
            "task": table["task"],
            "column": pc.divide(pc.index_in(table["step"], pa.array(steps, pa.int32())), width),
            "rate": pc.greater_equal(table["reward"], PASSING_REWARD),
            "failed": pc.is_null(table["reward"]),
            "tampered": pc.is_valid(table["tampering"]),
        }
    )
    order = [*_ORDERS.get(query.get("order", ""), []), ("task", "ascending"), ("task_id", "ascending")]
    page = page_of(_counted(marks, ["task_id", "task"]).sort_by(order), query)
    tasks = {task["task_id"]: task | {"cells": [None] * len(columns)} for task in page["rows"]}
    shown = marks.filter(pc.is_in(marks["task_id"], pa.array(list(tasks), pa.string())))
    for cell in _counted(shown, ["task_id", "column"]).to_pylist():
        tasks[cell.pop("task_id")]["cells"][cell["column"]] = cell
    return page | {"rows": list(tasks.values()), "phase": phase, "columns": [[own[0], own[-1]] for own in columns]}


def _counted(marks: pa.Table, keys: list[str]) -> pa.Table:
    measures = [("rate", "mean"), ("rate", "count"), ("failed", "sum"), ("tampered", "sum")]
    names = {"rate_mean": "rate", "rate_count": "graded", "failed_sum": "failed", "tampered_sum": "tampered"}
    return marks.group_by(keys, use_threads=False).aggregate(measures).rename_columns(names)
