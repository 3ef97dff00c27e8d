"""Search-R1: the model may search, then answers. 1 if the answer matches an expected one, after normalising."""

import asyncio
import hashlib
import json
import logging
import os
import re
import sqlite3
import string
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, override

import aiohttp
from filelock import FileLock

from skyrl_agent.config import Config
from skyrl_agent.config.sections import SearchConfig
from skyrl_agent.errors import UserError
from skyrl_agent.gym.dataset import read_records
from skyrl_agent.gym.protocol import (
    EpisodeFactory,
    Row,
    Step,
    TextEpisode,
    after_reasoning,
    retrying,
    tagged,
)
from skyrl_agent.system.atomic import atomic_path
from skyrl_agent.system.installation import cache_folder
from skyrl_agent.system.threads import in_own_thread

logger = logging.getLogger(__name__)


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
    """Build the BM25 index of a file of passages, on disk, with SQLite's full-text search. Raises UserError."""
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


PROBE = "history of the bicycle"
_REFUSALS = (400, 413, 422)


class RetrievalError(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class RetrievalClient:
    """Calls Search-R1's retrieval server, over connections that all of a process's episodes share."""

    def __init__(self, config: SearchConfig, connections: int) -> None:
        self._config = config
        self._url = config.search_url or ""
        self._connections = connections
        self._slots = asyncio.Semaphore(connections)  # a wait for a connection must not count as the server's
        self._client: aiohttp.ClientSession | None = None

    async def passages(self, query: str) -> list[str]:
        """Return the query's passages. Raises RetrievalError, unless the server refuses only this query."""
        try:
            return await self.ask(query, self._config.max_attempts)
        except RetrievalError as error:
            if error.status not in _REFUSALS:
                raise
        await self.ask(PROBE, self._config.max_attempts)
        return []

    async def ask(self, query: str, attempts: int) -> list[str]:
        return await retrying(attempts, _is_temporary)(self._post, query)

    async def release(self) -> None:
        client, self._client, self._slots = self._client, None, asyncio.Semaphore(self._connections)
        if client:
            await client.close()

    async def _post(self, query: str) -> list[str]:
        self._client = self._client or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=self._connections),
            timeout=aiohttp.ClientTimeout(total=self._config.timeout),
        )
        # Search-R1's server reads `queries`, and SkyRL's copy of it `query`.
        body = {"queries": [query], "query": query, "topk": self._config.topk, "return_scores": True}
        try:
            async with self._slots, self._client.post(self._url, json=body) as response:
                status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            raise RetrievalError(f"{self._url} cannot be reached: {str(error) or 'it took too long'}") from None
        quoted = " ".join(text[:200].split())
        if status != 200:
            raise RetrievalError(f"{self._url} answered {status}: {quoted}", status)
        try:
            return [_contents(hit) for hits in json.loads(text)["result"] for hit in hits][: self._config.topk]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RetrievalError(f"{self._url} gave no passages in Search-R1's form: {quoted}") from None


def _is_temporary(error: BaseException) -> bool:
    return isinstance(error, RetrievalError) and (not 400 <= error.status < 500 or error.status in (408, 429))


def _contents(hit: Any) -> str:
    document = hit.get("document", hit)
    return str(document if isinstance(document, str) else document["contents"]).strip()


_KEY = "environment.skyrl_gym.search"
_MAX_QUERY = 1000
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SearchR1(EpisodeFactory):
    """Answers the model's searches, and grades its answer by exact match."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        super().__init__(config, run_dir)
        self._own = self.settings.search
        self._client = RetrievalClient(self._own, self.settings.max_env_workers)
        self._cores = asyncio.Semaphore(min(self.settings.max_env_workers, os.cpu_count() or 1))
        self._indexes: dict[Path, Path] = {}

    @override
    def check(self, row: Row) -> None:
        if not _expected(row.ground_truth):
            raise UserError('its ground truth has no answers. Write it as {"target": ["an answer", "another"]}.')

    @override
    async def prepare(self, rows: Sequence[Row]) -> None:
        if not self._own.search_url:
            for corpus in dict.fromkeys(map(self._corpus, rows)):
                await self._index(corpus)
            return
        try:
            await self._client.ask(PROBE, attempts=2)
        except RetrievalError as error:
            raise UserError(f"{_KEY}.search_url: {error}\nStart the server, or remove the key to use BM25.") from None

    @override
    def new_episode(self, row: Row) -> TextEpisode:
        return _SearchEpisode(row, self)

    @override
    async def release(self) -> None:
        await self._client.release()

    async def passages(self, row: Row, query: str) -> list[str]:
        if self._own.log_requests:
            logger.info("searching for %r", query)
        if self._own.search_url:
            return await self._client.passages(query)
        async with self._cores:
            index = await self._index(self._corpus(row))
            return await in_own_thread(partial(best_passages, index, query, self._own.topk))

    def _corpus(self, row: Row) -> Path:
        return self._own.corpus or row.folder / "corpus.jsonl"

    async def _index(self, corpus: Path) -> Path:
        if corpus not in self._indexes:
            if not corpus.is_file():
                raise UserError(f"{_KEY}.corpus: there is no {corpus}. Give a file of passages, or set search_url.")
            self._indexes[corpus] = await in_own_thread(partial(build_index, corpus))
        return self._indexes[corpus]


class _SearchEpisode(TextEpisode):
    stop = ("</search>", "</answer>")

    def __init__(self, row: Row, kind: SearchR1) -> None:
        super().__init__(row)
        self._factory = kind
        self._turns_left = kind.config.generator.max_turns

    @override
    async def step(self, reply: str) -> Step:
        self._turns_left -= 1
        action = after_reasoning(reply)
        if (answer := tagged(action, "answer")) is not None:
            expected = _expected(self.row.ground_truth)
            is_right = any(_matches(answer, one) for one in expected)
            return Step(reward=float(is_right), done=True, note=f"answered {answer:.200}; expected {expected}")
        if not self._turns_left:
            return Step(note="no answer")
        text = "".join(c if c.isprintable() else " " for c in (tagged(action, "search") or "")[:_MAX_QUERY])
        if not (query := " ".join(text.split())):
            return Step("Write a query between <search> and </search>, or the answer between <answer> and </answer>.")
        passages = await self._factory.passages(self.row, query)
        found = "\n".join(f"Doc {number}: {passage}" for number, passage in enumerate(passages, 1))
        return Step(f"<information>{found or 'Nothing was found.'}</information>")


def _expected(ground_truth: Any) -> list[str]:
    answers = ground_truth.get("target") if isinstance(ground_truth, dict) else ground_truth
    return [str(one) for one in (answers if isinstance(answers, list) else [answers]) if one is not None]


def _matches(answer: str, expected: str) -> bool:
    if wanted := _normalised(expected):
        return _normalised(answer) == wanted
    return bool(answer) and answer.lower() == expected.strip().lower()  # or an empty reply would match "The The"


def _normalised(text: str) -> str:
    """SQuAD's rule: no case, punctuation, articles or extra spaces."""
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
