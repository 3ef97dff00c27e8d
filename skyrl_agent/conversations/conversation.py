"""One conversation to imitate."""

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from skyrl_agent.episode import Message, Task
from skyrl_agent.errors import UserError
from skyrl_agent.gateway.messages import InvalidRequestError, normalized


@dataclass(frozen=True)
class Conversation(Task):
    """A task as far as a schedule is concerned. Its name says where it was read."""

    packed: bytes = field(default=b"", repr=False)
    """Compressed, since a whole dataset is held."""
    replies: int = 0
    reward: float | None = None
    task_id: str | None = None
    """Of the task that it was played on, if that is known."""

    @classmethod
    def of(
        cls,
        origin: str,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        reward: float | None = None,
        task_id: str | None = None,
    ) -> Self:
        """A reply with a `weight` of 0 is context only."""
        try:
            plain = [normalized(message) for message in messages]
        except InvalidRequestError as error:
            raise UserError(f"{origin}: {error}. Mend or remove it.") from None
        imitated = [
            index
            for index, message in enumerate(plain)
            if index and message["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        text = json.dumps([plain, list(tools), imitated]).encode()
        digest = hashlib.sha256(text).hexdigest()[:16]
        return cls(digest, origin, "", None, zlib.compress(text, 1), len(imitated), reward, task_id)

    def unpacked(self) -> tuple[list[Message], list[dict[str, Any]], list[int]]:
        """The messages, the tools, and the places of the replies to imitate."""
        messages, tools, imitated = json.loads(zlib.decompress(self.packed))
        return messages, tools, imitated
