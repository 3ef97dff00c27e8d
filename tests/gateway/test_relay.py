import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web

from skyrl_agent.episode import Limit, Usage
from skyrl_agent.gateway.config import EndpointConfig, GatewayConfig, key_for
from skyrl_agent.gateway.relay import RelayGateway, Upstream
from skyrl_agent.gateway.session import SessionRules
from skyrl_agent.inference.config import SamplingConfig
from tests.support.endpoint import scripted_endpoint
from tests.support.episodes import ask

RULES = SessionRules(SamplingConfig(temperature=0.3, max_generate_length=9), max_seq_len=20, max_turns=9, max_calls=9)
TOO_LONG = "This model's maximum context length is 12 tokens."


@asynccontextmanager
async def relayed(*replies, answer=None, rules=RULES, **config):
    script = iter(replies)
    async with (
        scripted_endpoint(answer or (lambda _: next(script))) as served,
        Upstream(EndpointConfig(base_url=served.url, max_attempts=2), "theirs") as upstream,
        RelayGateway(upstream, GatewayConfig(**config)) as gateway,
    ):
        with gateway.open(rules, episode_id="e", seed=0) as (session, endpoint):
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
    assert (session.reported_usage, served.keys) == (Usage(2, 1 + 4, 2 + 1), {None})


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


OVERFLOWS = {
    "vLLM": (400, "This model's maximum context length is 900 tokens. However, you requested 990 tokens."),
    "vLLM's engine": (400, "The decoder prompt (length 990) is longer than the maximum model length of 900."),
    "SGLang": (400, "Input length (990 tokens) exceeds the maximum allowed length (894 tokens)."),
    "TGI's input": (422, "Input validation error: `inputs` must have less than 900 tokens. Given: 990"),
    "TGI's total": (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 900."),
    "llama.cpp": (400, "the request exceeds the available context size, try increasing it"),
    "llama.cpp while it samples": (500, "Context size has been exceeded."),
    "Ollama": (500, "the input length exceeds the context length"),
    "OpenAI": (400, "Your input exceeds the context window of this model."),
    "Anthropic": (400, "prompt is too long: 990 tokens > 900 maximum"),
    "Anthropic's total": (400, "input length and `max_tokens` exceed context limit: 800 + 200 > 900"),
    "Gemini": (400, "The input token count (990) exceeds the maximum number of tokens allowed (900)."),
    "Bedrock": (400, "Input is too long for requested model."),
    "Bedrock's Titan": (400, "Too many input tokens. Max input tokens: 900, request input token count: 990"),
    "OpenRouter": (200, "This endpoint's maximum context length is 900 tokens."),
    "xAI": (400, "This model's maximum prompt length is 900 but the request contains 990 tokens."),
    "Groq and Cerebras": (400, "Please reduce the length of the messages or completion."),
    "Kimi": (400, "Your request exceeded model token limit: 900"),
}


async def second_call(answer, text="Go on."):
    """The session after a first call that is answered, and a second that gets `answer(body)`."""
    async with relayed(answer=lambda body: "ok" if body["messages"][0]["content"] == "Q" else answer(body)) as parts:
        session, endpoint, _ = parts
        await ask(endpoint, "Q")
        await ask(endpoint, text)
    return session


@pytest.mark.parametrize("server", OVERFLOWS)
async def test_an_overflow_is_known_in_each_servers_words(server):
    status, message = OVERFLOWS[server]
    error = {"error": {"message": message}}
    session = await second_call(
        lambda body: web.json_response(error, status=status) if body["messages"][0]["content"] == "Go on." else "ok"
    )
    assert (session.refused_at, session.failure) == (Limit.CONTEXT, None)


@pytest.mark.parametrize(("cause", "limit"), [("length", Limit.CONTEXT), ("content", None)])
async def test_a_refusal_in_unknown_words_is_an_overflow_only_if_any_text_as_long_is_refused(cause, limit):
    def answer(body):
        text = body["messages"][0]["content"]
        return refusal(400, "nope") if (len(text) > 500 if cause == "length" else "word" in text) else "ok"

    session = await second_call(answer, "word " * 101)
    assert (session.limit, bool(session.failure)) == (limit, not limit)


def newest_that_fit(sizes):
    return max(size for start in range(len(sizes)) if (size := sum(sizes[start:])) <= 500)


async def long_conversation(count, turns=6, words=120):
    """The session and the requests after `turns` calls, where the endpoint reports `count(words of each message)`."""

    def answer(body):
        usage = {"prompt_tokens": count([len(m["content"].split()) for m in body["messages"]]), "completion_tokens": 1}
        return web.json_response({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage})

    async with relayed(answer=answer, rules=replace(RULES, max_seq_len=9999)) as (session, endpoint, served):
        turn = [{"role": "user", "content": "word " * words}, {"role": "assistant", "content": "ok"}]
        for earlier in range(turns):
            if not (await ask(endpoint, turn * earlier + turn[:1])).is_success:
                break
    return session, served.requests


@pytest.mark.parametrize("count", [newest_that_fit, lambda sizes: min(500, sum(sizes))], ids=["messages", "tokens"])
async def test_an_endpoint_that_silently_drops_the_start_of_a_prompt_has_a_full_context(count, caplog):
    session, _ = await long_conversation(count)
    assert (session.refused_at, session.failure) == (Limit.CONTEXT, None)
    assert session.reported_usage.calls in (4, 5) and "OLLAMA_CONTEXT_LENGTH" in caplog.text


async def test_a_first_prompt_that_is_silently_cut_fails_the_episode():
    session, _ = await long_conversation(lambda sizes: min(500, sum(sizes)), words=2000)
    assert "does not fit the endpoint's context: it read only 500 tokens" in session.failure


async def test_an_endpoint_that_reads_all_is_never_probed():
    session, requests = await long_conversation(sum)
    assert (session.limit, session.reported_usage.calls, len(requests)) == (None, 6, 6)


@pytest.mark.parametrize(
    "count",
    [lambda _: 0, lambda _: 1, lambda sizes: sizes[-1] if sizes[0] == 120 else sum(sizes)],
    ids=["no count", "a made-up count", "a count without cached tokens"],
)
async def test_a_low_count_alone_ends_no_episode(count):
    session, _ = await long_conversation(count)
    assert (session.limit, session.failure, session.reported_usage.calls) == (None, None, 6)


async def test_a_limit_on_tokens_a_minute_is_no_overflow():
    said = "Too many tokens, please wait before trying again."
    session = await second_call(lambda _: refusal(500, said, **{"Retry-After": "0.01"}))
    assert session.limit is None and said in session.failure


@pytest.mark.parametrize(
    "body",
    ["", " \n", "{}", '{"choices": []}', '{"choices": [{"message": {"content": null}, "finish_reason": "stop"}]}'],
)
async def test_an_empty_200_is_asked_for_again_and_then_fails_the_episode(body):
    empty = [refusal(200, body, **{"Retry-After": "0.01"}) for _ in range(3)]
    async with relayed(empty[0], "ok", *empty[1:]) as (session, endpoint, _):
        assert (await ask(endpoint, "Q")).json()["choices"][0]["message"]["content"] == "ok"
        await ask(endpoint, "Q")
    assert "gave no chat completion" in session.failure


async def test_a_model_that_ends_its_turn_at_once_has_replied():
    silent = {"choices": [{"message": {"content": ""}, "finish_reason": "stop"}], "usage": {"completion_tokens": 1}}
    async with relayed(web.json_response(silent)) as (session, endpoint, _):
        assert (await ask(endpoint, "Q")).is_success
    assert session.failure is None


@pytest.mark.parametrize(
    ("url", "named", "key"),
    [
        ("https://api.openai.com/v1", None, "openai"),
        ("https://openrouter.ai/api/v1", None, "router"),
        ("https://proxy.example/v1", None, "openai"),
        ("https://other.example/v1", None, ""),
        ("https://api.openai.com.other.example/v1", None, ""),
        ("http://api.openai.com/v1", None, ""),
        ("https://other.example/v1", "OPENROUTER_API_KEY", "router"),
    ],
)
def test_a_key_is_for_its_own_service_or_a_url_that_it_was_paired_with(monkeypatch, url, named, key):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("OPENROUTER_API_KEY", "router")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://proxy.example/v1/")
    assert key_for(url, named) == key


@pytest.mark.parametrize(
    ("said", "ending"),
    [({"stop_reason": "</a>"}, "</a>"), ({"stop_reason": None}, ""), ({"matched_stop": 2}, ""), ({}, "</a>")],
)
async def test_an_open_tag_is_closed_unless_the_endpoint_says_that_no_stop_text_came(said, ending):
    choice = {"message": {"content": "<a>1"}, "finish_reason": "stop"} | said
    async with relayed(web.json_response({"choices": [choice]})) as (_, endpoint, _):
        response = await ask(endpoint, "Q", stop=["</a>"], include_stop_str_in_output=True)
    assert response.json()["choices"][0]["message"]["content"] == "<a>1" + ending


@pytest.mark.parametrize(
    ("stopped", "whole", "content"),
    [
        ({"content": None, "reasoning": "End in "}, {"content": "<a>3</a> more", "reasoning": "</a>"}, "<a>3</a>"),
        ("<think>End in ", "<think></a></think><a>3</a> more", "<think></a></think><a>3</a>"),
    ],
)
async def test_a_reply_that_a_stop_text_ended_inside_its_reasoning_is_asked_for_again(stopped, whole, content):
    async with relayed(stopped, whole) as (_, endpoint, served):
        answer = await ask(endpoint, "Q", stop="</a>", include_stop_str_in_output=True)
    assert answer.json()["choices"][0]["message"]["content"] == content
    assert [request.get("stop") for request in served.requests] == [["</a>"], None]
