"""The conversations of one episode, so that a request's old messages need only be compared."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from skyrl_agent.episode import Message
from skyrl_agent.gateway.messages import identity, normalized, unsent_parts
from skyrl_agent.gateway.template import Tools
from skyrl_agent.tokens import ROOT, common_prefix_length


@dataclass(slots=True)
class _Node:
    """Of a trie, with one message a level."""

    following: dict[Hashable, "_Node"] = field(default_factory=dict)
    segment: int | None = None
    """Set where the conversation ends in a sampled reply: the latest one with that text."""
    unsent: Message = field(default_factory=dict)

    def after(self, key: Hashable) -> "_Node":
        return self.following.setdefault(key, _Node())


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """Normalized."""
    _as_sent: list[Message]
    _nodes: list[_Node]
    """One for the tools, then one for each message."""
    transcript: list[Message] = field(default_factory=list)
    """The messages, with what the harness dropped from each reply."""

    def last_reply(self) -> tuple[int, int]:
        """The segment of the last sampled reply that it passes through, and the count of messages up to its end."""
        for count in range(len(self.messages), 0, -1):
            if (segment := self._nodes[count].segment) is not None:
                return segment, count
        return ROOT, 0

    def followed_by(self, reply: Message, *, was_cut: bool) -> list[Message]:
        """The transcript with `reply`."""
        unsent = self._nodes[-1].after(identity(reply)).unsent = unsent_parts(reply, was_cut=was_cut)
        return [*self.transcript, reply | unsent]

    def remember(self, reply: Message, segment: int) -> None:
        self._nodes[-1].after(identity(reply)).segment = segment


class History:
    def __init__(self) -> None:
        self._root = _Node()
        self._latest = Conversation([], [], [self._root])

    def read(self, messages: Sequence[Message], tools: Tools) -> Conversation:
        latest, start = self._latest, self._root.after(json.dumps(tools, sort_keys=True))
        known = common_prefix_length(latest._as_sent, list(messages)) if latest._nodes[0] is start else 0
        new = [normalized(message) for message in messages[known:]]
        nodes = [start, *latest._nodes[1 : known + 1]]
        for message in new:
            nodes.append(nodes[-1].after(identity(message)))
        as_sent = latest._as_sent[:known] + [dict(message) for message in messages[known:]]
        whole = [message | node.unsent for message, node in zip(new, nodes[known + 1 :], strict=True)]
        self._latest = Conversation(latest.messages[:known] + new, as_sent, nodes, latest.transcript[:known] + whole)
        return self._latest
