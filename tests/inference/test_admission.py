"""Admission, in virtual time. Servers are names, or the simulator's."""

import asyncio
import functools
import random
from contextlib import AsyncExitStack

import pytest

from benchmarks.simulated_vllm import Rates, Script, SimulatedEngine, SimulatedServer, Turn
from skyrl_agent.inference.admission import IDLE_SECONDS, Admission
from skyrl_agent.inference.config import SamplingConfig
from skyrl_agent.inference.engine import Request
from tests.support.virtual_time import SkippingLoop


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 1e6), loop_factory=SkippingLoop)

    return run


class Episodes:
    """Episodes named by letters. Each has a prompt of its own, unless told otherwise."""

    def __init__(self, **caches):
        self.caches = caches
        self.admission = Admission(lambda: self.caches, max_seq_len=4)
        self._open = {}

    async def begin(self, names, priority=0):
        for name in names:
            self._open[name] = AsyncExitStack()
            await self._open[name].enter_async_context(self.admission.episode(name, priority))

    async def end(self, name):
        await self._open.pop(name).aclose()
        await asyncio.sleep(0.001)

    async def call(self, name, tokens, prompt=None):
        """Make a call that takes no time once admitted. Returns its task, whose result is the server."""

        async def call():
            request = Request([ord(prompt or name)] * tokens, SamplingConfig(), 1, 0, episode_id=name)
            with self.admission.call(request) as episode:
                return await self.admission.server_for(episode)

        calling = asyncio.create_task(call())
        await asyncio.sleep(0.001)
        return calling

    async def server(self, *arguments):
        return (await self.call(*arguments)).result()


@in_virtual_time
async def test_an_episode_stays_on_its_server_and_moves_when_that_dies():
    episodes = Episodes(x=1000, y=1000)
    await episodes.begin("abc")
    assert [await episodes.server(*call) for call in [("a", 100), ("b", 50), ("c", 50), ("a", 700)]] == list("xyyx")
    await asyncio.sleep(2 * IDLE_SECONDS)
    assert [await episodes.server(name, 60) for name in "bc"] == ["y", "y"]
    del episodes.caches["y"]
    assert await episodes.server("b", 70) == "x"


@in_virtual_time
async def test_the_newest_episode_is_held_back_when_contexts_outgrow_the_cache_and_nothing_passes_it():
    episodes = Episodes(x=1000)
    await episodes.begin("abc")
    for call in [("a", 300), ("b", 300), ("a", 600)]:
        assert await episodes.server(*call) == "x"
    held, small = await episodes.call("b", 400), await episodes.call("c", 10)
    assert await episodes.server("a", 2000) == "x", "the oldest goes on, whatever its size"
    assert not held.done() and not small.done()
    await episodes.end("a")
    assert held.result() == "x"
    await episodes.end("b")
    assert small.result() == "x"


@in_virtual_time
async def test_the_last_episodes_spread_over_servers_that_have_emptied():
    episodes = Episodes(x=1000, y=1000)
    await episodes.begin("abcde")
    assert [await episodes.server(name, 100) for name in "abcde"] == list("xyxyx")
    await episodes.end("b")
    await episodes.end("d")
    assert [await episodes.server(name, 100) for name in "aceace"] == list("yxxyxx")


@in_virtual_time
async def test_a_shared_prompt_counts_once():
    episodes = Episodes(x=1000)
    await episodes.begin("abcd")
    assert [await episodes.server(name, 700, "p") for name in "abc"] == ["x"] * 3
    assert not (await episodes.call("d", 700)).done()


@in_virtual_time
async def test_an_episode_that_stops_calling_gives_up_its_place_and_so_does_a_cancelled_call():
    episodes = Episodes(x=1000)
    await episodes.begin("abc")
    await episodes.server("a", 700)
    cancelled, held = await episodes.call("b", 700), await episodes.call("c", 700)
    cancelled.cancel()
    await asyncio.sleep(IDLE_SECONDS - 1)
    assert not held.done()
    await asyncio.sleep(2)
    assert held.result() == "x"


@in_virtual_time
async def test_an_earlier_step_takes_the_place_of_a_later_one():
    episodes = Episodes(x=1000)
    await episodes.begin("a", priority=2)
    await episodes.begin("b", priority=1)
    assert await episodes.server("a", 700) == await episodes.server("b", 700) == "x"
    assert not (await episodes.call("a", 710)).done()


@in_virtual_time
async def test_only_so_many_episodes_start_ahead_and_the_earliest_step_starts_first():
    episodes = Episodes(x=10)
    names = [chr(number) for number in range(100, 132)]
    await episodes.begin(names)
    late, dropped, early = (
        asyncio.create_task(episodes.begin(name, priority=step)) for name, step in [("a", 2), ("b", 0), ("c", 1)]
    )
    await asyncio.sleep(1)
    assert not (late.done() or dropped.done() or early.done())
    dropped.cancel()
    await episodes.server(names[0], 1)
    assert early.done() and not late.done()


async def play(schedules, seed):
    draw = random.Random(seed)
    servers = [SimulatedServer(Rates(0.01, 0.001, 0, 0), 6000, 2048) for _ in range(2)]
    engine, ended = SimulatedEngine(servers, 4000, schedules=schedules), []

    async def episode(name):
        turns = [Turn(draw.randint(1, 20), 200, draw.choice([0.1] * 50 + [99])) for _ in range(draw.randint(1, 15))]
        async with AsyncExitStack() as stack:
            if schedules:
                await stack.enter_async_context(engine.admission.episode(str(name), name % 2))
            await engine.play(str(name), Script(name // 4, 100, turns))
        ended.append(name)

    await asyncio.gather(*map(episode, range(48)))
    assert sorted(ended) == list(range(48))
    return sum(server.totals["prefill_tokens"] for server in servers)


@pytest.mark.parametrize("seed", range(3))
@in_virtual_time
async def test_under_pressure_every_episode_ends_and_far_less_is_computed_again(seed):
    assert await play(True, seed) < await play(False, seed) / 2
