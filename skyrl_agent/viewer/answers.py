"""What the page can ask about a run."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyrl_agent.viewer.causes import failures
from skyrl_agent.viewer.decoding import decoded_tree
from skyrl_agent.viewer.files import Row, episode_files
from skyrl_agent.viewer.index import Index
from skyrl_agent.viewer.records import Records
from skyrl_agent.viewer.replies import turns_of
from skyrl_agent.viewer.search import Search
from skyrl_agent.viewer.selection import Query, matching, ordered, page_of
from skyrl_agent.viewer.standing import why_untrained
from skyrl_agent.viewer.task_map import task_map

_CONTENTS = ("instruction", "messages", "verifier_output", "files", "tools", "times", "attempts")


class Answers:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir.resolve()
        self.index = Index(self._path)
        self._search = Search()
        self.by_name: dict[str, Callable[[Query], Any]] = {
            "run": self._run,
            "metrics": self._metrics,
            "count": self._count,
            "map": lambda query: task_map(self.index.current().table, query),
            "failures": lambda query: failures(matching(self.index.current().table, query)),
            "episodes": self._episodes,
            "group": self._group,
            "contents": self._contents,
            "tokens": self._tokens,
        }

    def _run(self, _: Query) -> Row:
        """The page polls this. It asks for the rest again only when `revision` changes."""
        records = Records(self._path)
        stamps = [(file.modified_ns, file.size, file.path) for file in episode_files(self._path)]
        with suppress(OSError):
            status = (self._path / "metrics.jsonl").stat()
            stamps.append((status.st_mtime_ns, status.st_size, "metrics.jsonl"))
        return {
            "name": self._path.name,
            "command": records.command,
            "model": records.model,
            "revision": str(hash(tuple(stamps))),
            "written_ms": max(stamps)[0] // 1_000_000 if stamps else None,
        }

    def _metrics(self, _: Query) -> Row:
        """A list for each key, with a place for each step."""
        rows = Records(self._path).metrics
        return {key: [row.get(key) for row in rows] for key in sorted({"step"}.union(*rows))}

    def _count(self, _: Query) -> Row:
        snapshot = self.index.current()
        return {"episodes": len(snapshot.table), "problems": snapshot.problems}

    def _episodes(self, query: Query) -> Row:
        snapshot = self.index.current()
        table, searched = ordered(matching(snapshot.table, query), query), 1.0
        if "text" in query:
            table, searched = self._search.narrow(table, snapshot.files, query["text"])
        return page_of(table, query) | {"searched": searched}

    def _group(self, query: Query) -> list[Row]:
        snapshot, records = self.index.current(), Records(self._path)
        group = snapshot.group_of(snapshot.find(query.get("id", "")))
        return [episode | {"file": None, "untrained": why_untrained(episode, group, records)} for episode in group]

    def _contents(self, query: Query) -> list[Row]:
        return [
            {
                "instruction": row.get("instruction") or "",
                "turns": turns_of(json.loads(row.get("messages") or "[]")),
                "verifier_output": row.get("verifier_output") or "",
                "files": json.loads(row.get("files") or "{}"),
                "tools": json.loads(row.get("tools") or "[]"),
                "times": dict(row.get("times") or ()),
                "attempts": row.get("attempts"),
            }
            for row in self.index.read(query.get("ids", "").split(","), _CONTENTS)
        ]

    def _tokens(self, query: Query) -> Row:
        (row,) = self.index.read([query.get("id", "")], ["token_tree"])
        return decoded_tree(row.get("token_tree") or [], Records(self._path))
