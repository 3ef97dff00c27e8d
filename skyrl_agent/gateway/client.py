"""Asks an episode's endpoint for a reply, for the environments that take the turns themselves."""

from typing import Any

import aiohttp

from skyrl_agent.episode import Limit, Message
from skyrl_agent.gateway.endpoint import Endpoint

LIMIT_CODES = {Limit.CONTEXT: "skyrl_agent_context_full", Limit.CALLS: "skyrl_agent_episode_over"}
"""One ends a refusal's message, the only part that every client passes on. OpenAI's own codes would not do: Messages
has none, and another service of an agent's could send them."""


class LimitError(Exception):
    """The episode gets no more replies, and is to be graded as it stands."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit


def limit_named_in(text: str) -> Limit | None:
    """`text` is the body of a refusal, or anything that quotes one."""
    return next((limit for limit, code in LIMIT_CODES.items() if code in text), None)


def patient_client() -> aiohttp.ClientSession:
    """It has no time limit: a call may wait minutes for the next weights."""
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None))


async def ask(
    client: aiohttp.ClientSession, endpoint: Endpoint, messages: list[Message], **fields: Any
) -> tuple[Message, bool]:
    """The reply, and whether it was cut short. `fields` go in the request. Raises LimitError."""
    body = {"model": endpoint.model, "messages": messages, **fields}
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    async with client.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers) as response:
        if response.status == 200:
            choice = (await response.json())["choices"][0]
            return choice["message"], choice["finish_reason"] == "length"
        text = await response.text(errors="replace")
    if limit := limit_named_in(text):
        raise LimitError(limit)
    raise RuntimeError(f"the gateway answered {response.status}: {text[:400]}")
