import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from skyrl_agent.episode import Limit, Usage
from skyrl_agent.gateway.config import EndpointConfig, GatewayConfig
from skyrl_agent.gateway.relay import RelayGateway
from skyrl_agent.gateway.session import SessionRules
from skyrl_agent.gateway.upstream import Upstream
from skyrl_agent.inference.config import SamplingConfig
from tests.support.endpoint import scripted_endpoint
from tests.support.episodes import ask

RULES = SessionRules(SamplingConfig(temperature=0.3, max_generate_length=9), max_seq_len=20, max_turns=9, max_calls=9)
TOO_LONG = "This model's maximum context length is 12 tokens."


@asynccontextmanager
async def relayed(*replies, **config):
    script = iter(replies)
    async with (
        scripted_endpoint(lambda _: next(script)) as served,
        Upstream(EndpointConfig(base_url=served.url, max_attempts=2), "theirs") as upstream,
        RelayGateway(upstream, GatewayConfig(**config)) as gateway,
    ):
        with gateway.open(RULES, episode_id="e", seed=0) as (session, endpoint):
            yield session, endpoint, served


def refusal(status, text="no", **headers):
    return web.Response(status=status, text=text, headers=headers)


@pytest.mark.parametrize("keep", [True, False])
async def test_the_runs_settings_apply_and_reasoning_goes_back_as_it_came(keep, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    async with relayed({"content": "a b", "reasoning": "why"}, "c", keep_reasoning=keep) as (session, endpoint, served):
        reply = (await ask(endpoint, "Q", temperature=2, max_tokens=1)).json()["choices"][0]["message"]
        history = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "a b"}]
        await ask(endpoint, [*history, {"role": "user", "content": "R"}])
    first, second = served.requests
    sampling = {"temperature": 0.3, "top_p": 1, "top_k": -1, "max_tokens": 9}
    assert first == {"model": "theirs", "messages": history[:1], **sampling}
    assert reply == history[1] | {"reasoning_content": "why"}
    assert second["messages"][1] == history[1] | ({"reasoning": "why"} if keep else {})
    assert (session.reported_usage, served.keys) == (Usage(2, 1 + 4, 2 + 1), {"Bearer the-key"})


async def test_a_rate_limit_is_waited_out_on_our_time_and_a_lasting_fault_fails_the_episode():
    busy = {"Retry-After": "0.3"}
    async with relayed(refusal(429, **busy), "ok", refusal(500, **busy), refusal(500, "down")) as (
        session,
        endpoint,
        _,
    ):
        with session.clock.stopped():  # so that only what the calls charge shows
            before, started = session.clock.now(), time.monotonic()
            assert (await ask(endpoint, "Q")).is_success
            assert session.clock.now() - before <= time.monotonic() - started - 0.3
        assert (await ask(endpoint, "Q")).status_code == 401
    assert "answered 500: down" in session.failure


async def test_equal_replies_each_keep_their_own_reasoning():
    async with relayed(*({"content": "ls", "reasoning": why} for why in "abc")) as (_, endpoint, served):
        turn = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "ls"}]
        for turns in range(3):
            await ask(endpoint, turn * turns + turn[:1])
    assert [message.get("reasoning") for message in served.requests[-1]["messages"][1::2]] == ["a", "b"]


@pytest.mark.parametrize(
    "choice", [{"finish_reason": "error", "message": {}}, {"message": {"content": [{"image": 1}]}}]
)
async def test_an_answer_that_is_no_reply_fails_the_episode(choice):
    answers = [web.json_response({"choices": [choice]}, headers={"Retry-After": "0.01"}) for _ in range(2)]
    async with relayed(*answers) as (session, endpoint, _):
        await ask(endpoint, "Q")
    assert session.failure


async def test_a_refused_token_limit_is_renamed_or_dropped():
    replies = [
        refusal(400, "Unknown: top_k"),
        refusal(400, "Use 'max_completion_tokens' instead."),
        refusal(400, TOO_LONG),
        "ok",
    ]
    async with relayed(*replies) as (_, endpoint, served):
        assert (await ask(endpoint, "Q")).is_success
    limits = [[key for key in request if key.startswith("max_")] for request in served.requests]
    assert limits == [["max_tokens"], ["max_tokens"], ["max_completion_tokens"], []]
    assert ["top_k" in request for request in served.requests] == [True, False, False, False]


@pytest.mark.parametrize("whose", ["theirs", "ours"])
async def test_a_full_context_truncates_and_is_no_failure(whose):
    replies = [refusal(400, TOO_LONG), refusal(400, TOO_LONG)] if whose == "theirs" else ["ok"]
    async with relayed("ok", *replies) as (session, endpoint, _):
        await ask(endpoint, "Q")
        response = await ask(endpoint, "word " * 20)
    assert "maximum context length" in response.json()["error"]["message"]
    assert (session.limit, session.failure) == (Limit.CONTEXT, None)
