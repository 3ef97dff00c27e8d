"""Several vLLM servers as one engine."""

import time
from collections import Counter, OrderedDict
from typing import NoReturn

from skyrl_agent.errors import RunError
from skyrl_agent.inference.engine import Completion, Request
from skyrl_agent.inference.stop_texts import Decode
from skyrl_agent.inference.vllm.pool import Pool
from skyrl_agent.inference.vllm.reply import Reply
from skyrl_agent.inference.vllm.server import RefusedError, Server, ServerDownError
from skyrl_agent.inference.vllm.tokens import Sampled, sample

_REMEMBERED_EPISODES = 2**16  # no one says when an episode ends
_MAX_INTERRUPTIONS = 5  # in a row, that gave no token and that no sync explains


class VllmEngine:
    """A request that a sync aborts goes on from its ids. Without `decode`, one with stop texts starts over."""

    def __init__(self, pool: Pool, max_seq_len: int, *, seeded: bool = True, decode: Decode | None = None) -> None:
        self._pool = pool
        self._max_seq_len = max_seq_len
        self._seeded = seeded
        self._decode = decode
        self._homes: OrderedDict[str, Server] = OrderedDict()
        self._requests = Counter[Server]()
        self._episodes = Counter[Server]()

    async def generate(self, request: Request) -> Completion:
        request.check_fits(self._max_seq_len)
        started, reply, interruptions = time.monotonic(), Reply(request, self._decode), 0
        while reply.finish_reason is None:
            server = self._choose(request.episode_id, await self._pool.ready())
            version, closings, had = self._pool.version, self._pool.closings, len(reply.token_ids)
            try:
                piece = await self._sample(server, reply.rest(), version)
            except ServerDownError:
                continue  # the pool gives up on a server that keeps dying
            met_sync = self._pool.closings != closings
            if piece and (version is None or piece.labels == {self._pool.label(version)}):
                reply.add(piece, version or 0)
            elif piece and not met_sync:
                self._stop_as_stale(server, piece)
            # Any other piece reached its server during a sync, and its weights may not have passed their check.
            interruptions = 0 if met_sync or len(reply.token_ids) > had else interruptions + 1
            if interruptions == _MAX_INTERRUPTIONS:
                raise RunError(
                    f"vLLM turned away or aborted one request {_MAX_INTERRUPTIONS} times. "
                    "Something else is pausing a server."
                )
        waited = time.monotonic() - started - reply.sampling_seconds
        return Completion(reply.token_ids, reply.logprobs, reply.versions, reply.finish_reason, waited)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _sample(self, server: Server, request: Request, version: int | None) -> Sampled | None:
        """None if it gave no token, or broke off before it named the weights."""
        self._requests[server] += 1
        try:
            piece = await sample(server, request, self._pool.label(version or 0), seeded=self._seeded)
        except RefusedError as error:
            if error.status != 503:  # a sync paused the server while the request was on its way
                raise
            return None
        finally:
            self._requests[server] -= 1
        return piece if piece.token_ids and piece.finish_reason in ("stop", "length", "abort") else None

    def _choose(self, episode_id: str, ready: list[Server]) -> Server:
        server = self._homes.pop(episode_id, None)
        if server is None or server not in ready:
            # Episodes between two turns have no request running, so a tie goes to the server that was given fewest.
            server = min(ready, key=lambda server: (self._requests[server], self._episodes[server]))
            self._episodes[server] += 1
        if episode_id:
            self._homes[episode_id] = server
            if len(self._homes) > _REMEMBERED_EPISODES:
                self._homes.popitem(last=False)
        return server

    def _stop_as_stale(self, server: Server, piece: Sampled) -> NoReturn:
        ours = self._pool.label(self._pool.version or 0)
        error = RunError(
            f"{server.name} is stale: it sampled from weights that it calls {', '.join(sorted(piece.labels))}, and "
            f"this run's are {ours}. Something else has restarted it or loaded weights into it."
        )
        self._pool.fail(error)
        raise error
