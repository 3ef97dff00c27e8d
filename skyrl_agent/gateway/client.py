"""Asks an episode's endpoint for a reply, for the environments that take the turns themselves."""

from typing import Any

import aiohttp

from skyrl_agent.episode import Limit, Message
from skyrl_agent.gateway.endpoint import Endpoint


class LimitError(Exception):
    """The episode gets no more replies, and is to be graded as it stands."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit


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
    if response.status == 401:
        raise LimitError(Limit.CALLS)
    if response.status == 400 and "maximum context length" in text:
        raise LimitError(Limit.CONTEXT)
    raise RuntimeError(f"the gateway answered {response.status}: {text[:400]}")
