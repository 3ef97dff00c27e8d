"""Keeps keys and tokens out of what a run writes."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, override

_SECRET_NAME = re.compile(r"(key|api_?keys|secret|password|token|token_id|credentials?|authorization)$", re.IGNORECASE)
REDACTED = "REDACTED"
_SHORTEST = 8  # a shorter value is a switch, and would match ordinary text


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and name != "reward_key"


class Redactor:
    """Knows the secrets in the environment's variables and in `settings`, by their names."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self._secrets = sorted({*secrets_in(os.environ), *secrets_in(settings)}, key=len, reverse=True)

    def __call__(self, text: str, *more: str) -> str:
        for secret in (*more, *self._secrets):
            text = text.replace(secret, REDACTED) if secret else text
        return text


class RedactingFormatter(logging.Formatter):
    def __init__(self, template: str, settings: Mapping[str, Any]) -> None:
        super().__init__(template)
        self._redact = Redactor(settings)

    @override
    def format(self, record: logging.LogRecord) -> str:
        return self._redact(super().format(record))


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str) and is_secret_name(name):
        template = re.fullmatch(r"\$\{(\w+)(:-.*)?\}", value)
        secret = os.environ.get(template[1], "") if template else value.removeprefix("Bearer ")
        if len(secret) >= _SHORTEST:
            yield secret
