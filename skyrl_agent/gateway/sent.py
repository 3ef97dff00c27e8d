"""What an episode's harness has been sent, and may later name by its id."""

from dataclasses import dataclass

from skyrl_agent.episode import Message
from skyrl_agent.gateway.messages import InvalidRequestError
from skyrl_agent.gateway.wire import Json
from skyrl_agent.tokens import common_prefix_length


@dataclass
class _Call:
    sampled: str
    first_returned: str | None = None


class Sent:
    def __init__(self) -> None:
        self._calls: dict[str, _Call | None] = {}
        self._conversations: dict[str, list[Message]] = {}
        self._items: dict[str, Json] = {}
        self._latest: list[Message] = []

    def keep_calls(self, reply: Message) -> None:
        for call in reply.get("tool_calls", ()):
            is_ambiguous = call["id"] in self._calls  # someone else's endpoint may repeat its ids
            self._calls[call["id"]] = None if is_ambiguous else _Call(call["function"]["arguments"])

    def arguments(self, call_id: str, returned: str) -> str:
        """A call's arguments as they were sampled, given those that came back.

        A harness that gets them decoded may fill in defaults or respell numbers. So the form in which a call first
        comes back stands for the sampled one, and only a later change is an edit of the history.
        """
        if (call := self._calls.get(call_id)) is None:
            return returned
        call.first_returned = call.first_returned or returned
        return call.sampled if returned == call.first_returned else returned

    def keep_response(self, response: Json, conversation: list[Message]) -> None:
        # Sharing the messages keeps a harness that sends its whole history from having it stored for each turn.
        shared = common_prefix_length(self._latest, conversation)
        self._latest = self._conversations[response["id"]] = self._latest[:shared] + conversation[shared:]
        self._items |= {item["id"]: item for item in response["output"]}

    def conversation(self, response_id: str) -> list[Message]:
        return _stored(self._conversations, response_id)

    def item(self, item_id: str) -> Json:
        return _stored(self._items, item_id)


def _stored[T](store: dict[str, T], key: str) -> T:
    if key not in store:
        raise InvalidRequestError(f"this episode has not stored {key!r}; send the whole history, or store=true")
    return store[key]
