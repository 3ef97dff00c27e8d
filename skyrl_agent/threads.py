"""A thread for blocking calls that may never return, which must hold up neither the event loop nor Ctrl-C."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from typing import Any


class OwnThread:
    """Makes its calls in order, on one thread, as objects such as SQLite's connections require."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="blocking calls", daemon=True).start()

    def submit[T](self, function: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        self._calls.put((function, future))
        return future

    async def call[T](self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(function))

    def close(self) -> None:
        """The thread ends after the calls that it has been given."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except (SystemExit, StopIteration) as error:  # neither may reach an event loop
                    future.set_exception(RuntimeError(f"the environment raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)


async def in_own_thread[T](function: Callable[[], T]) -> T:
    with closing(OwnThread()) as thread:
        return await thread.call(function)
