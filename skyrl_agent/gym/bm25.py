"""BM25 over a file of passages, by SQLite's full-text search. The index is built once, on disk."""

import hashlib
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from skyrl_agent.errors import UserError
from skyrl_agent.gym.records import read_records
from skyrl_agent.locations import cache_folder
from skyrl_agent.runs.atomic import atomic_path

_VERSION = 1
_MAX_WORDS = 32
# They weigh next to nothing, and each would have most of the corpus scored.
_COMMON = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be by did do does for from has have how in is it of on or s that the this to was were "
        "what when where which who with",
    )
)


def build_index(corpus: Path) -> Path:
    """Raises UserError."""
    cache = cache_folder() / "bm25"
    try:
        status = corpus.stat()
        key = ascii((_VERSION, str(corpus.resolve()), status.st_size, status.st_mtime_ns))
        index = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.sqlite"
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(index.with_suffix(".lock")):
            if not index.exists():
                with atomic_path(index) as draft, closing(sqlite3.connect(draft)) as connection, connection:
                    connection.execute("PRAGMA journal_mode = OFF")
                    connection.execute("CREATE VIRTUAL TABLE passages USING fts5(text, tokenize = 'porter unicode61')")
                    if connection.executemany("INSERT INTO passages VALUES (?)", _passages(corpus)).rowcount < 1:
                        raise UserError(f"{corpus} holds no passages. Give a file with at least one.")
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"{corpus} cannot be indexed in {cache}: {error}. Check both, or set XDG_CACHE_HOME.") from None
    return index


def best_passages(index: Path, query: str, count: int) -> list[str]:
    words = list(dict.fromkeys(re.findall(r"[^\W_]+", query.lower())))
    words = [word for word in words if word not in _COMMON] or words
    if not words:
        return []
    any_of = " OR ".join(f'"{word}"' for word in words[:_MAX_WORDS])  # quoted, so that no word is an operator
    with closing(sqlite3.connect(f"{index.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
        rows = connection.execute("SELECT text FROM passages(?) ORDER BY rank LIMIT ?", (any_of, count))
        return [text for (text,) in rows]


def _passages(corpus: Path) -> Iterator[tuple[str]]:
    for place, record in read_records(corpus):
        if "contents" not in record and "text" not in record:
            raise UserError(f'{place}: is no passage. Give it "contents", or "title" and "text".')
        text = record.get("contents") or f"{record.get('title', '')}\n{record.get('text', '')}"
        yield (str(text).strip().encode(errors="replace").decode(),)
