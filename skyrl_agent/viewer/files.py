"""The files that hold a run's episodes: a parquet file for each batch, and the journal's file for each episode."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_agent.episode import Phase
from skyrl_agent.errors import UserError
from skyrl_agent.runs.batches import Batch, journal_batches, order_of_play, stored_batches
from skyrl_agent.runs.manifest import check_version

type Row = dict[str, Any]

SUMMARY = pa.schema(
    {
        **dict.fromkeys(("episode_id", "task", "task_id", "outcome", "limit", "error", "tampering"), "string"),
        **dict.fromkeys(("reward", "seconds"), "float64"),
        "calls": "int32",
        "filtered": "bool",
    }
)
"""The small columns, which are held for every episode. A file of an earlier release lacks some."""

UNREADABLE = (OSError, ValueError, KeyError, TypeError, UserError, pa.ArrowException)
"""What reading raises for a file that is gone, damaged or from a later release."""

_BATCH_ROWS = 64  # a step's file can be larger than the memory
_places_by_schema: dict[bytes | None, list[int]] = {}


class EpisodeFile(NamedTuple):
    """One that has been replaced compares unequal."""

    path: str
    size: int
    modified_ns: int
    step: int
    phase: Phase

    @property
    def is_journal(self) -> bool:
        return self.path.endswith(".json")

    def summary(self) -> pa.Table:
        if self.is_journal:
            return pa.Table.from_pylist([self._entry(whole=False)], SUMMARY)
        with pa.OSFile(self.path) as source:
            reader = pq.ParquetReader()  # a ParquetFile works out its columns' places anew, and holds the GIL for that
            reader.open(source, pre_buffer=False)
            stored = reader.metadata.metadata or {}
            check_version(Path(self.path), int(stored[b"format_version"]))
            return reader.read_all(_summary_places(reader, stored.get(b"ARROW:schema")), use_threads=False)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """With those of `columns` that it has."""
        if self.is_journal:
            entry = self._entry(whole=True)
            yield pa.RecordBatch.from_pylist([{name: entry[name] for name in columns if name in entry}])
            return
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)

    def rows(self, episode_ids: set[str], columns: Sequence[str]) -> dict[str, Row]:
        if self.is_journal:
            entry = self._entry(whole=True)
            return {entry["episode_id"]: entry}
        found: dict[str, Row] = {}
        for batch in self.batches(["episode_id", *columns]):
            for position, episode_id in enumerate(batch["episode_id"].to_pylist()):
                if episode_id in episode_ids:
                    (found[episode_id],) = batch.slice(position, 1).to_pylist()
            if len(found) == len(episode_ids):
                break
        return found

    def _entry(self, *, whole: bool) -> Row:
        path = Path(self.path)
        data = path.read_bytes()
        # Parsing the tokens is nearly all of the cost. No string can hold these marks, as its quotes are escaped.
        start, end = data.find(b', "messages": '), data.rfind(b', "verifier_output": ')
        entry: Row = json.loads(data if whole or not 0 < start < end else data[:start] + data[end:])
        check_version(path, entry["format_version"])
        return entry


def _summary_places(reader: pq.ParquetReader, schema: bytes | None) -> list[int]:
    """Of the summary's columns that the file has."""
    if schema is not None and schema in _places_by_schema:
        return _places_by_schema[schema]
    paths = reader.column_paths
    places = [paths.index([name]) for name in SUMMARY.names if [name] in paths]
    if len(places) == len(SUMMARY):  # or a damaged file would hide a column of all the others
        _places_by_schema[schema] = places
    return places


def episode_files(run_dir: Path) -> list[EpisodeFile]:
    """In the order of play. The journal is listed first, so that a batch that moves meanwhile is not missed."""
    journal = [_file(entry, batch) for batch in journal_batches(run_dir) for entry in _entries(batch)]
    stored = [_file(batch.entry, batch) for batch in stored_batches(run_dir)]
    files = [*filter(None, stored), *sorted(filter(None, journal), key=lambda file: (file.modified_ns, file.path))]
    return sorted(files, key=lambda file: order_of_play(file.step, file.phase))


def _file(entry: os.DirEntry[str], batch: Batch) -> EpisodeFile | None:
    with suppress(OSError):
        status = entry.stat()
        return EpisodeFile(entry.path, status.st_size, status.st_mtime_ns, batch.step, batch.phase)
    return None


def _entries(batch: Batch) -> list[os.DirEntry[str]]:
    try:
        return [entry for entry in os.scandir(batch.entry) if entry.name.endswith(".json")]
    except OSError:
        return []
