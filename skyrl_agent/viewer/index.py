"""A table of every episode's small columns, which follows the run folder as it changes."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_agent.errors import UserError
from skyrl_agent.viewer.files import SUMMARY, UNREADABLE, EpisodeFile, Row, episode_files

_REQUIRED = ("episode_id", "task", "task_id", "outcome", "reward")
_READERS = min(4, os.cpu_count() or 1)

type _Summary = pa.Table | str | None
"""A file's small columns, or why they cannot be read. None if it is gone."""


class GoneError(Exception):
    """What a link names is not in the run folder."""


@dataclass(frozen=True)
class Snapshot:
    files: list[EpisodeFile]
    table: pa.Table
    """In the order of play. Besides the summary: `step`, `phase`, `in_journal` and `file`, an index into `files`."""
    problems: list[str]

    def find(self, episode_id: str) -> Row:
        position = pc.index(self.table["episode_id"], episode_id).as_py()
        if position < 0:
            raise GoneError("The run has no such episode. A resumed run may have dropped it, and played it again.")
        row: Row = self.table.slice(position, 1).to_pylist()[0]
        return row

    def group_of(self, episode: Row) -> list[Row]:
        table = self.table
        for name in ("step", "phase", "task_id"):
            table = table.filter(pc.equal(table[name], episode[name]))
        rows: list[Row] = table.to_pylist()
        return rows


class Index:
    """Any thread may use it. A file is read once, until it is replaced."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._lock = threading.Lock()
        self._summaries: dict[EpisodeFile, _Summary] = {}
        self._snapshot: Snapshot | None = None

    def current(self) -> Snapshot:
        with self._lock:
            for _ in range(3):  # a file that vanishes has usually moved from the journal to a parquet file
                files = episode_files(self._run_dir)
                if self._snapshot and files == list(self._summaries):
                    return self._snapshot
                known = self._summaries | _summaries_of([file for file in files if file not in self._summaries])
                self._summaries = {file: known[file] for file in files if known[file] is not None}
                self._snapshot = _combined(self._summaries)
                if len(self._summaries) == len(files):
                    break
            assert self._snapshot
            return self._snapshot

    def read(self, episode_ids: Sequence[str], columns: Sequence[str]) -> list[Row]:
        """Large columns of a few episodes, wherever these are by now."""
        for _ in range(2):
            snapshot = self.current()
            places = {episode_id: snapshot.files[snapshot.find(episode_id)["file"]] for episode_id in episode_ids}
            with suppress(*UNREADABLE):
                rows: dict[str, Row] = {}
                for file in set(places.values()):
                    rows |= file.rows({key for key, place in places.items() if place == file}, columns)
                return [rows[episode_id] for episode_id in episode_ids]
        raise GoneError("The episode's file is damaged, or is being replaced.")


def _summaries_of(files: list[EpisodeFile]) -> dict[EpisodeFile, _Summary]:
    """Each thread takes a whole share. A future for each small file would add a third to the time."""

    def read_share(first: int) -> dict[EpisodeFile, _Summary]:
        return {file: _summary_or_problem(file) for file in files[first::_READERS]}

    with ThreadPoolExecutor(_READERS) as pool:
        return {file: found for share in pool.map(read_share, range(_READERS)) for file, found in share.items()}


def _summary_or_problem(file: EpisodeFile) -> _Summary:
    try:
        table = file.summary()
        if table.schema.equals(SUMMARY):
            return table
        if missing := set(_REQUIRED) - set(table.schema.names):
            raise ValueError(f"it has no {', '.join(sorted(missing))}")
        absent = {field.name: pa.nulls(len(table), field.type) for field in SUMMARY}
        return pa.table(absent | dict(zip(table.schema.names, table.columns, strict=True))).cast(SUMMARY)
    except FileNotFoundError:
        return None
    except UserError as error:
        return str(error)
    except UNREADABLE as error:
        return f"{file.path}: cannot be read as episodes ({error}), so it is left out."


def _combined(summaries: dict[EpisodeFile, _Summary]) -> Snapshot:
    tables = {file: table for file, table in summaries.items() if isinstance(table, pa.Table)}
    table = pa.concat_tables(tables.values() or [SUMMARY.empty_table()]).combine_chunks()
    numbers = pa.array([number for number, part in enumerate(tables.values()) for _ in range(len(part))], pa.int32())
    by_file = {
        "file": pa.array(range(len(tables)), pa.int32()),
        "step": pa.array([file.step for file in tables], pa.int32()),
        "phase": pa.array([file.phase for file in tables], pa.string()),
        "in_journal": pa.array([file.is_journal for file in tables], pa.bool_()),
    }
    for name, values in by_file.items():
        table = table.append_column(name, values.take(numbers))
    if any(file.is_journal for file in tables):  # for a moment, and after a kill, a batch is in both places
        ids, in_journal = table["episode_id"], table["in_journal"]
        is_stored = pc.is_in(ids, ids.filter(pc.invert(in_journal)).combine_chunks())
        table = table.filter(pc.invert(pc.and_(in_journal, is_stored)))
    return Snapshot(list(tables), table, [problem for problem in summaries.values() if isinstance(problem, str)])
