"""Keeps the host's keys from an agent: out of its commands, and out of what it starts if it runs on the host.

Harbor runs a plain `BaseAgent` in this process, where a client with default settings would call the real provider with
the host's key. Setting the variables would not do: episodes run at once, and judges and sandboxes need the host's
values. So the standard library is patched, to no effect outside `environ_overlaid`.
"""

import os
import subprocess
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, override

from harbor.environments.base import BaseEnvironment

from skyrl_agent.integrations.harbor.patches import method_wrapped
from skyrl_agent.system.redaction import REDACTED, secrets_in

_SHORTEST_KEY = 16  # a password such as "postgres" may be a word of the task
_TRANSFERS = ("upload_file", "upload_dir", "download_file", "download_dir")


@dataclass(frozen=True)
class _Overlay:
    variables: Mapping[str, str]
    hidden: Collection[str]

    def hides(self, value: str) -> bool:
        return value not in self.variables.values() and any(secret in value for secret in self.hidden)


_OVERLAY = ContextVar[_Overlay | None]("os.environ overlay", default=None)


def host_secrets(given: Mapping[str, str]) -> list[str]:
    """The keys in this process's variables, the longest first, but for those that the user gave to the agent."""
    with _overlaid(None):
        unasked = set(secrets_in(os.environ)) - set(given.values())
    return sorted((each for each in unasked if len(each) >= _SHORTEST_KEY), key=len, reverse=True)


@contextmanager
def commands_cleaned(sandbox: BaseEnvironment, secrets: Collection[str]) -> Iterator[None]:
    """Keep `secrets` out of the sandbox's commands. Some of Harbor's agents copy keys from `os.environ` into them."""

    def clean(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, REDACTED)
        return text

    async def as_the_host(method: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        with _overlaid(None):  # a provider's own client needs its key
            return await method(*args, **kwargs)

    async def cleaned(
        execute: Any, command: str, cwd: str | None = None, env: dict[str, str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        env = env and {name: clean(value) for name, value in env.items()}
        return await as_the_host(execute, clean(command), cwd, env, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(method_wrapped(sandbox, "exec", cleaned))
        for name in _TRANSFERS:
            stack.enter_context(method_wrapped(sandbox, name, as_the_host))
        yield


@contextmanager
def environ_overlaid(variables: Mapping[str, str], hidden: Collection[str] = ()) -> Iterator[None]:
    """Have `os.environ` give `variables` to the current task, and to the tasks, threads and processes that it starts.

    Those processes also lack each variable that holds one of the `hidden` values.
    """
    _patch_the_standard_library()
    with _overlaid(_Overlay(variables, hidden)):
        yield


@contextmanager
def _overlaid(overlay: _Overlay | None) -> Iterator[None]:
    token = _OVERLAY.set(overlay)
    try:
        yield
    finally:
        _OVERLAY.reset(token)


def _call_overlaid(overlay: _Overlay, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _overlaid(overlay):
        return function(*args, **kwargs)


class _OverlaidEnviron(os._Environ):  # type: ignore[type-arg]
    @override
    def __getitem__(self, name: str) -> Any:
        overlay = _OVERLAY.get()
        return overlay.variables[name] if overlay and name in overlay.variables else super().__getitem__(name)


@cache
def _patch_the_standard_library() -> None:
    popen: Any = subprocess.Popen.__init__
    system, start, submit = os.system, threading.Thread.start, ThreadPoolExecutor.submit

    @wraps(popen)
    def overlaid_popen(*args: Any, **kwargs: Any) -> None:
        if overlay := _OVERLAY.get():
            env = {**os.environ, **overlay.variables} if kwargs.get("env") is None else kwargs["env"]
            kwargs["env"] = {name: value for name, value in env.items() if not overlay.hides(os.fsdecode(value))}
        popen(*args, **kwargs)

    def overlaid_system(command: Any) -> int:
        if _OVERLAY.get() is None:
            return system(command)
        code = subprocess.call(command, shell=True)
        return code << 8 if code >= 0 else -code  # a wait status

    def overlaid_start(thread: threading.Thread) -> None:
        if overlay := _OVERLAY.get():
            vars(thread)["run"] = partial(_call_overlaid, overlay, thread.run)
        start(thread)

    def overlaid_submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (overlay := _OVERLAY.get()) is None:
            return submit(pool, function, *args, **kwargs)
        with _overlaid(None):  # a thread that the pool starts now goes on to serve others
            return submit(pool, _call_overlaid, overlay, function, *args, **kwargs)

    os.environ.__class__ = _OverlaidEnviron
    os.system = overlaid_system
    subprocess.Popen.__init__ = overlaid_popen  # type: ignore[method-assign]
    threading.Thread.start = overlaid_start  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = overlaid_submit  # type: ignore[method-assign,assignment]
