import asyncio
import re
import socket
from dataclasses import replace

import aiohttp
import openai
import pytest

from skyrl_agent.episode import Limit
from skyrl_agent.errors import UserError
from skyrl_agent.gateway.endpoint import create_client
from skyrl_agent.gateway.session import SessionRules
from skyrl_agent.inference.config import SamplingConfig
from tests.support.episodes import ask
from tests.support.scripted import ScriptedEngine, gateway_for

SAMPLING = SamplingConfig(temperature=0.7, max_generate_length=200)
RULES = SessionRules(SAMPLING, max_seq_len=1000, max_turns=4, max_calls=4)
QUESTION = [{"role": "user", "content": "Q"}]


async def test_the_openai_client_gets_reasoning_and_tool_calls_under_the_runs_settings():
    engine = ScriptedEngine(['<think>why</think><tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'])
    async with gateway_for(engine) as gateway:
        with gateway.open(RULES, episode_id="e", seed=0) as (_, endpoint):
            async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, timeout=None) as client:
                tools = [{"type": "function", "function": {"name": "f"}}]
                response = await client.chat.completions.create(
                    model="other", messages=QUESTION, tools=tools, temperature=0, top_p=0.1, max_tokens=2
                )
                assert [model.id async for model in client.models.list()] == [endpoint.model]
    (choice,), (request,) = response.choices, engine.requests
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "why")
    assert choice.message.tool_calls[0].function.arguments == '{"x": 1}'
    assert (request.sampling, request.max_tokens) == (SAMPLING, 200)
    assert response.usage.prompt_tokens == len(request.prompt_ids)


async def test_an_address_is_on_loopback_unguessable_and_good_for_one_episode():
    engine = ScriptedEngine(["ok"])
    async with gateway_for(engine) as gateway:
        with (
            gateway.open(RULES, episode_id="e", seed=0) as (first, endpoint),
            gateway.open(RULES, episode_id="e", seed=0) as (second, other),
        ):
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{48}/v1", endpoint.base_url)
            assert other.base_url != endpoint.base_url
            assert (await ask(replace(endpoint, base_url=f"{gateway.url}/{'0' * 48}/v1"), "Q")).status_code == 401
            assert (await ask(endpoint, "Q")).status_code == 200
            assert (first.tree.sampled_count, second.tree.sampled_count) == (3, 0)
        assert (await ask(endpoint, "Q")).status_code == 401
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("messages", "fields", "advice"),
    [
        ([], {}, "messages"),
        (QUESTION, {"n": 5}, "this episode has 4 left"),
        ([{"role": "robot", "content": ""}], {}, "robot"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "must be text"),
        ([{"role": "assistant", "tool_calls": [{}]}], {}, "function.name"),
    ],
)
async def test_a_request_that_cannot_be_served_is_told_why(messages, fields, advice):
    async with gateway_for(ScriptedEngine(["ok"])) as gateway:
        with gateway.open(RULES, episode_id="e", seed=0) as (session, endpoint):
            response = await ask(endpoint, messages, **fields)
    assert (response.status_code, session.failure) == (400, None)
    assert advice in response.json()["error"]["message"]


async def test_stop_text_reaches_the_engine_and_is_cut_from_the_content():
    engine = ScriptedEngine(["query</search> and"])
    async with gateway_for(engine) as gateway:
        with gateway.open(RULES, episode_id="e", seed=0) as (_, endpoint):
            response = await ask(endpoint, "Q", stop="</search>")
    assert response.json()["choices"][0]["message"]["content"] == "query"
    assert engine.requests[0].stop_texts == ("</search>",)


async def test_closing_an_episode_cancels_its_request():
    cancelled = asyncio.Event()

    async def never(*_):
        try:
            endpoint.closed.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with gateway_for(ScriptedEngine(never)) as gateway:
        with gateway.open(RULES, episode_id="e", seed=0) as (session, endpoint):
            assert (await ask(endpoint, "Q")).status_code == 401
            await cancelled.wait()
    assert (session.tree.segments, session.failure) == ([], None)


async def test_a_port_in_use_names_the_key():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"generator\.gateway"):
        async with gateway_for(ScriptedEngine([]), port=taken.getsockname()[1]):
            pass


async def test_a_websocket_is_refused_with_the_status_that_stops_codex_from_retrying(caplog):
    async with gateway_for(ScriptedEngine([])) as gateway, create_client() as client:
        with (
            gateway.open(RULES, episode_id="e", seed=0) as (_, endpoint),
            pytest.raises(aiohttp.WSServerHandshakeError) as refused,
        ):
            await client.ws_connect(f"{endpoint.base_url}/responses")
    assert (refused.value.status, caplog.text) == (426, "")


@pytest.mark.parametrize(
    ("path", "body", "answered"),
    [
        ("messages/count_tokens", {"messages": QUESTION}, 240),
        ("responses/input_tokens", {"input": "Q", "padding": "x" * 2**17}, 14),
    ],
    ids=["many", "long"],
)
async def test_a_flood_of_token_counts_ends_its_own_episode_only(path, body, answered):
    async def count(endpoint):
        async with client.post(f"{endpoint.base_url}/{path}", json=body) as response:
            return response.status

    async with gateway_for(ScriptedEngine([])) as gateway, create_client() as client:
        with (
            gateway.open(RULES, episode_id="e", seed=0) as (session, endpoint),
            gateway.open(RULES, episode_id="other", seed=0) as (_, other),
        ):
            assert [await count(endpoint) for _ in range(answered + 1)] == [200] * answered + [401]
            assert (session.limit, session.failure, await count(other)) == (Limit.CALLS, None, 200)
