"""Keeps a terminal from obeying the text that it shows."""

import re

_BIDI_CONTROLS = "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_UNPRINTABLE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff{_BIDI_CONTROLS}]")


def printable(text: str) -> str:
    """Tasks and models write some of what we show, and an escape sequence or a bidi override in it must stay text."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
