"""A stream stays alive while its reply is sampled, and a late refusal still reaches its client."""

import asyncio

import anthropic
import openai
import pytest
from aiohttp import web

from skyrl_agent.gateway import server
from skyrl_agent.gateway.endpoint import create_client
from tests.gateway.clients import MessagesAgent
from tests.gateway.test_relay import TOO_LONG, relayed
from tests.gateway.test_wire import REPLIES, RULES, SCRIPT, converse, every_format, served

QUESTION = [{"role": "user", "content": "Q"}]
BODIES = {"chat/completions": {"messages": QUESTION}, "messages": {"messages": QUESTION}, "responses": {"input": "Q"}}


@pytest.fixture
def streaming(monkeypatch):
    """Makes heartbeats quick. Awaiting it waits until a stream has begun."""
    begun, send_stream = asyncio.Semaphore(0), server._send_stream
    monkeypatch.setattr(server, "_HEARTBEAT_SECONDS", 0.001)
    monkeypatch.setattr(server, "_send_stream", lambda *arguments: begun.release() or send_stream(*arguments))
    return begun.acquire


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("waits_for", ["the engine", "new weights"])
async def test_events_keep_arriving_until_the_reply_is_whole(streaming, path, waits_for):
    go_on = asyncio.Event()

    async def script(*_):
        await go_on.wait()
        return "the reply"

    async with served(script, MessagesAgent) as (agent, session, _), create_client() as client:
        session.may_sample = go_on if waits_for == "new weights" else None
        async with client.post(f"{agent.client.base_url}{path}", json=BODIES[path] | {"stream": True}) as response:
            early = [await response.content.readuntil(b"\n\n") for _ in range(8)]
            go_on.set()
            assert all(b"data: {" in event and b"the reply" not in event for event in early)
            assert b"the reply" in await response.read()


@every_format
async def test_the_official_clients_read_past_the_heartbeats(streaming, agent_class):
    async def script(_, number):
        await streaming()
        return SCRIPT[number]

    async with served(script, agent_class, True) as (agent, session, _):
        assert [reply[:4] for reply in await converse(agent)] == REPLIES
    assert len(session.tree.leaves()) == 1


@every_format
async def test_an_overflow_keeps_its_status_while_the_episode_waits_for_weights(streaming, agent_class):
    async with served(["ok"], agent_class, True) as (agent, session, _):
        session.may_sample = asyncio.Event()
        agent.say("x" * RULES.max_seq_len)
        with pytest.raises(agent.package.BadRequestError, match="maximum context length"):
            await agent.turn()


@every_format
@pytest.mark.parametrize("cause", ["context_full", "episode_over"])
async def test_a_refusal_after_the_stream_has_begun_is_raised_by_the_client(streaming, agent_class, cause):
    async def answer(body):
        if body.get("max_tokens"):  # an overflow is asked again without it
            await streaming()
        if cause == "episode_over":
            session.closed.set()
        return web.Response(status=400, text=TOO_LONG)

    async with relayed(answer=answer) as (session, endpoint, _), agent_class.at(endpoint.base_url, True) as agent:
        session.messages = QUESTION  # or the overflow would be the first prompt's, and fail the episode
        agent.client._client.event_hooks["response"].clear()  # its types lack an overflow's code
        agent.say("Q")
        with pytest.raises((openai.APIError, anthropic.APIError), match=f"skyrl_agent_{cause}") as refused:
            await agent.turn()
    if agent_class is MessagesAgent:
        assert refused.value.status_code == 200
        assert ("prompt is too long" in str(refused.value)) == (cause == "context_full")
    else:
        assert type(refused.value) is openai.APIError
        assert refused.value.code == {"context_full": "context_length_exceeded"}.get(cause, cause)


@pytest.mark.parametrize("waits_for", ["the engine", "new weights"])
async def test_a_hang_up_between_heartbeats_costs_no_turn_and_trains_nothing(streaming, waits_for):
    async def never(*_):
        await asyncio.Event().wait()

    async with served(never, MessagesAgent) as (agent, session, engine), create_client() as client:
        session.most_turns, session.may_sample = 1, asyncio.Event() if waits_for == "new weights" else None
        async with client.post(f"{agent.client.base_url}messages", json=BODIES["messages"] | {"stream": True}):
            session.clock.changed.clear()
        await session.clock.changed.wait()
        engine.script, session.may_sample = ["ok"], None
        agent.say("Q")
        assert (await agent.turn())[1] == "ok"
    assert len(list(session.tree.replies())) == 1
