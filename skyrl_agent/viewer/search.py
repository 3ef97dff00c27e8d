"""Finds text in episodes, a slice of time for each request, so that a search that nobody waits for stops."""

import json
import time
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_agent.viewer.files import UNREADABLE, EpisodeFile

_COLUMNS = ("episode_id", "task", "instruction", "messages", "verifier_output", "error", "tampering", "files")
_SLICE_SECONDS = 0.5


class Search:
    def __init__(self) -> None:
        self._hits_for = lru_cache(maxsize=8)(_no_hits)

    def narrow(self, table: pa.Table, files: list[EpisodeFile], text: str) -> tuple[pa.Table, float]:
        """The rows of `table` that are known to hold `text`, and the share of their files that has been searched."""
        hits, deadline = self._hits_for(text), time.monotonic() + _SLICE_SECONDS
        wanted = [files[number] for number in pc.unique(table["file"]).to_pylist()]
        pattern = _pattern(text)
        for file in wanted:
            if file not in hits:
                hits[file] = _episodes_with(pattern, file)
                if time.monotonic() > deadline:
                    break
        done = [hits[file] for file in wanted if file in hits]
        found = pa.array([episode_id for ids in done for episode_id in ids], pa.string())
        return table.filter(pc.is_in(table["episode_id"], found)), len(done) / len(wanted) if wanted else 1.0


def _no_hits(_text: str) -> dict[EpisodeFile, list[str]]:
    return {}


def _pattern(text: str) -> str:
    """Messages are stored as JSON, and a command inside one may be JSON again."""
    forms = {text, text.lower(), text.upper(), text.capitalize()}
    for _ in range(2):
        forms |= {json.dumps(form, ensure_ascii=escapes)[1:-1] for form in forms for escapes in (True, False)}
    distinct = sorted({form.lower() if form.isascii() else form for form in forms})
    return "|".join("".join(f"\\x{{{ord(character):x}}}" for character in form) for form in distinct)


def _episodes_with(pattern: str, file: EpisodeFile) -> list[str]:
    found: set[str] = set()
    try:
        for batch in file.batches(_COLUMNS):
            for column in batch.columns:
                if pa.types.is_string(column.type) and column.null_count < len(column):
                    holds = pc.match_substring_regex(column, pattern, ignore_case=True)
                    found.update(batch["episode_id"].filter(holds).to_pylist())
    except UNREADABLE:
        pass  # its episodes have moved to a file that the next request finds, or are gone
    return list(found)
