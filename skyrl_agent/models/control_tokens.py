"""Keeps a model's control tokens apart from text that only spells them, in encoding and in decoding.

Such text is escaped: it gets a mark after its first character, which no tokenizer or parser reads as the token.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from skyrl_agent.models.messages import encodable

# Random, so that no text can contain it; letters and digits, so that it passes through any template filter.
_ESCAPE = "p" + secrets.token_hex(12)
_UNMERGED = "\x01"  # SentencePiece vocabularies join it to nothing


class ControlTokens:
    """A tokenizer's added tokens that are markup, with the encoding and decoding that respect escapes."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()  # a tokenizer's file may turn either on
        self._backend.no_padding()
        added = tokenizer.added_tokens_decoder.items()
        markup = {i: token for i, token in added if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)}
        self.ids: dict[str, int] = {token.content: i for i, token in markup.items()}
        self._texts: dict[int, str] = {i: text for text, i in self.ids.items()}
        # Tags such as <think> are words to a prompt. DeepSeek's role tokens are not, though they are not special.
        self.tags = {t.content for t in markup.values() if not t.special and re.fullmatch(r"</?\w+>", t.content)}
        self.pattern = _any_of(self.ids)
        # SentencePiece puts a space before a text, which is wrong for one that continues another.
        adds_space = self._ids(_UNMERGED + "a") != self._ids(_UNMERGED) + self._ids("a")
        self._lead = _UNMERGED if adds_space else ""
        self._lead_length = len(self._ids(self._lead))

    def escaped(self, value: Any, *, keeps_tags: bool = False) -> Any:
        """Escape the text of control tokens in a string, or in all the strings of a JSON value."""
        if isinstance(value, str):
            return self._escaped(value, self.tags if keeps_tags else set())
        if isinstance(value, list | tuple):
            return [self.escaped(item, keeps_tags=keeps_tags) for item in value]
        if isinstance(value, dict):
            return dict(self.escaped(list(value.items()), keeps_tags=keeps_tags))
        return value

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """Encode as the tokenizer would, except that an escaped token is spelled out as ordinary text."""
        ids: list[int] = []
        for index, piece in enumerate(encodable(text).split(_ESCAPE)):
            ids += self._ids(self._lead + piece)[self._lead_length :] if index or continues else self._ids(piece)
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode(list(token_ids), skip_special_tokens=False)
        return text

    def decode_escaped(self, token_ids: Sequence[int]) -> str:
        """Decode, and escape what only spells a control token, as a model does that quotes a file.

        A tag that is spelled out still counts, unless the reply has that tag as a token too.
        """
        starts = [index for index, token in enumerate(token_ids) if token in self._texts]
        kept = self.tags - {self._texts[token_ids[index]] for index in starts}
        pieces = [self._escaped(self.decode(token_ids[: starts[0] if starts else None]), kept)]
        for start, end in pairwise([*starts, len(token_ids)]):
            control = self._texts[token_ids[start]]
            pieces += [control, self._escaped(self.decode(token_ids[start:end]).partition(control)[2], kept)]
        return "".join(pieces)

    def _escaped(self, text: str, kept: set[str]) -> str:
        return self.pattern.sub(lambda m: m[0] if m[0] in kept else m[0][0] + _ESCAPE + m[0][1:], text)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # finds no offsets
        return ids


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, "")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
