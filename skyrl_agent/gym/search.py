"""Search-R1: the model may search, then answers. 1 if the answer matches an expected one, after normalising."""

import asyncio
import logging
import os
import re
import string
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, override

from skyrl_agent.config import Config
from skyrl_agent.errors import UserError
from skyrl_agent.gym.bm25 import best_passages, build_index
from skyrl_agent.gym.kind import Game, Kind
from skyrl_agent.gym.protocol import Row, Step
from skyrl_agent.gym.replies import after_reasoning, tagged
from skyrl_agent.gym.retrieval import PROBE, RetrievalClient, RetrievalError
from skyrl_agent.threads import in_own_thread

logger = logging.getLogger(__name__)

_KEY = "environment.skyrl_gym.search"
_MAX_QUERY = 1000
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Search(Kind):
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
    def game(self, row: Row) -> Game:
        return _Question(row, self)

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


class _Question(Game):
    stop = ("</search>", "</answer>")

    def __init__(self, row: Row, kind: Search) -> None:
        super().__init__(row)
        self._kind = kind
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
        passages = await self._kind.passages(self.row, query)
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
