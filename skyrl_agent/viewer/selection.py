"""Filters, orders and pages of episodes, as a link's query gives them."""

import math
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_agent.errors import UserError
from skyrl_agent.viewer.causes import causes_of
from skyrl_agent.viewer.files import Row

type Query = Mapping[str, str]

PAGE_ROWS = 50


def matching(table: pa.Table, query: Query) -> pa.Table:
    """By every filter but the text."""
    masks = [pc.equal(table[name], query[name]) for name in ("task_id", "phase", "outcome") if name in query]
    if "task" in query:
        masks.append(pc.match_substring(table["task"], query["task"], ignore_case=True))
    for name in ("step", "reward"):
        for end, holds in (("min", pc.greater_equal), ("max", pc.less_equal)):
            if f"{name}_{end}" in query:
                masks.append(holds(table[name], number(query, f"{name}_{end}")))
    if "tampered" in query:
        masks.append(pc.equal(pc.is_valid(table["tampering"]), query["tampered"] != "no"))
    if "cause" in query:
        masks.append(pc.equal(causes_of(table), query["cause"]))
    while len(masks) > 1:
        masks.append(pc.and_(masks.pop(), masks.pop()))
    return table.filter(masks[0]) if masks else table


def ordered(table: pa.Table, query: Query) -> pa.Table:
    """By default in the order of play, in which a live run's new episodes move no earlier page."""
    match query.get("order"):
        case "newest":
            return table.take(pa.array(range(len(table))[::-1], pa.int64()))
        case "lowest":
            return table.sort_by([("reward", "ascending")])
        case "highest":
            return table.sort_by([("reward", "descending")])
    return table


def page_of(table: pa.Table, query: Query) -> Row:
    pages = max(1, math.ceil(len(table) / PAGE_ROWS))
    page = min(pages, max(1, int(number(query, "page")))) if "page" in query else 1
    rows = table.slice((page - 1) * PAGE_ROWS, PAGE_ROWS).to_pylist()
    return {"total": len(table), "page": page, "pages": pages, "rows": rows}


def number(query: Query, name: str) -> float:
    try:
        if math.isfinite(value := float(query[name])):
            return value
    except ValueError:
        pass
    raise UserError(f"{name}: {query[name]!r} is not a number.")
