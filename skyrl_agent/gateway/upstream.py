"""A client for any OpenAI-compatible endpoint."""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import aiohttp

from skyrl_agent.episode import Message
from skyrl_agent.errors import UserError
from skyrl_agent.gateway.config import EndpointConfig
from skyrl_agent.gateway.messages import InvalidRequestError, normalized
from skyrl_agent.inference.config import SamplingConfig

_OVERFLOW = re.compile(r"context[ _](length|window|size)|(prompt|input) is too long|max_model_len", re.IGNORECASE)
_PASSING = frozenset({200, 408, 409, 429, 500, 502, 503, 504, 529})
_MAX_PAUSE = 60.0
_BROKEN_OFF = ("error", "abort")


class UpstreamError(Exception):
    pass


class UpstreamOverflowError(UpstreamError):
    """The prompt does not fit the endpoint's context."""


@dataclass(frozen=True)
class Answer:
    message: Message
    was_cut: bool
    prompt_tokens: int
    """0 if the endpoint does not say."""
    reply_tokens: int
    waited_seconds: float
    """Spent on attempts that it refused, which is not the agent's."""


class Answerer(Protocol):
    async def complete(self, body: Mapping[str, Any], sampling: SamplingConfig, *, is_bounded: bool = True) -> Answer:
        """The reply to a chat request."""


class Upstream:
    """Use it inside `async with`."""

    def __init__(self, config: EndpointConfig, model: str) -> None:
        self._config = config
        self._model = model
        self._key = os.environ.get(config.key_variable, "").strip()
        self._limit_field = "max_tokens"
        self._unknown: set[str] = set()

    async def __aenter__(self) -> Self:
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(total=self._config.timeout_seconds, sock_connect=30),
            trust_env=True,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def check(self, sampling: SamplingConfig) -> None:
        """One short request, so that a wrong address, key or model costs no sandbox."""
        body = {"messages": [{"role": "user", "content": "Say OK."}]}
        try:
            await self.complete(body, sampling.model_copy(update={"max_generate_length": 16}), attempts=2)
        except UpstreamError as error:
            key = f"{self._config.key_variable} ({'set' if self._key else 'not set'})"
            raise UserError(
                f"generator.endpoint.base_url: {error}\nCheck the address (it often ends in /v1), the key in {key}, "
                f"and the model's name in trainer.policy.model.path ({self._model})."
            ) from None

    async def complete(
        self, body: Mapping[str, Any], sampling: SamplingConfig, *, is_bounded: bool = True, attempts: int = 0
    ) -> Answer:
        """Waits out rate limits and passing faults. Raises UpstreamError."""
        request = {"model": self._model, "temperature": sampling.temperature, **body}
        # Even when they are off, or a server would take its model's own defaults.
        request |= {"top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        off = {name for name, value in (("top_p", 1), ("top_k", -1)) if request[name] == value}
        started, failures = time.monotonic(), 0
        while True:
            waited, field = time.monotonic() - started, self._limit_field
            limit = {field: sampling.max_generate_length} if is_bounded else {}
            sent = {name: value for name, value in request.items() if name not in off & self._unknown}
            status, text, retry_after = await self._post(sent | limit | self._config.extra_body)
            if status == 200 and (answer := self._answer(text, waited)):
                return answer
            if status in (400, 422) and (unknown := {name for name in off if name in sent and name in text}):
                self._unknown |= unknown
            elif status == 400 and is_bounded and field == "max_tokens" and "max_completion_tokens" in text:
                self._limit_field = "max_completion_tokens"
            elif status in (400, 413, 422) and _OVERFLOW.search(text):
                if not is_bounded:
                    raise UpstreamOverflowError(self._quoted(text))
                is_bounded = False  # the prompt may fit, with less room after it than a whole reply
            else:
                failures += 1
                if (status and status not in _PASSING) or failures >= (attempts or self._config.max_attempts):
                    outcome = f"answered {status}" if status else "cannot be reached"
                    raise UpstreamError(f"{self._config.base_url} {outcome}: {self._quoted(text)}")
                await asyncio.sleep(min(retry_after or 2 ** (failures - 1) * random.uniform(0.5, 1), _MAX_PAUSE))

    async def _post(self, request: Mapping[str, Any]) -> tuple[int, str, float]:
        """The status, or 0 if none came; the body or the cause; and the seconds that it asks us to wait."""
        try:
            async with self._client.post(f"{self._config.base_url}/chat/completions", json=request) as response:
                asked = re.fullmatch(r"\d+(\.\d+)?", response.headers.get("Retry-After", ""))
                return response.status, await response.text(errors="replace"), float(asked[0]) if asked else 0
        except (aiohttp.ClientError, OSError) as error:
            return 0, str(error) or type(error).__name__, 0

    def _answer(self, text: str, waited: float) -> Answer | None:
        """None if the endpoint says that it broke off."""
        try:
            reply = json.loads(text)
            if reply.get("error") or reply["choices"][0].get("finish_reason") in _BROKEN_OFF:
                return None
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            tokens = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
            message = choice["message"] | {"role": "assistant"}
            normalized(message)
            return Answer(message, choice.get("finish_reason") == "length", next(tokens), next(tokens), waited)
        except (ValueError, LookupError, TypeError, AttributeError, InvalidRequestError):
            raise UpstreamError(f"{self._config.base_url} gave no chat completion: {self._quoted(text)}") from None

    def _quoted(self, text: str) -> str:
        return " ".join((text.replace(self._key, "REDACTED") if self._key else text).split())[:400]
