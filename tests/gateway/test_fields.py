"""What a request asks of its reply is honoured with exact tokens, or refused with the reason."""

import json

import pytest

from skyrl_agent.gateway.endpoint import create_client
from tests.gateway.clients import FUNCTION, SCHEMA, ChatAgent, MessagesAgent, ResponsesAgent
from tests.gateway.test_relay import relayed
from tests.gateway.test_session import user
from tests.gateway.test_wire import call, every_format, plain_and_streamed, served
from tests.support.episodes import ask
from tests.support.scripted import assert_trains_what_was_sampled

CHOICES = {
    ChatAgent: {
        "none": {"tool_choice": "none"},
        "required": {"tool_choice": "required"},
        "named": {"tool_choice": {"type": "function", "function": {"name": "bash"}}},
        "single": {"parallel_tool_calls": False},
    },
    ResponsesAgent: {
        "none": {"tool_choice": "none"},
        "required": {"tool_choice": "required"},
        "named": {"tool_choice": {"type": "function", "name": "bash"}},
        "single": {"parallel_tool_calls": False},
    },
    MessagesAgent: {
        "none": {"tool_choice": {"type": "none"}},
        "required": {"tool_choice": {"type": "any"}},
        "named": {"tool_choice": {"type": "tool", "name": "bash"}},
        "single": {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
    },
}
TOOLS = [{"type": "function", "function": FUNCTION | {"name": name}} for name in ("bash", "edit")]
LS = ("bash", {"command": "ls"})


async def two_turns(agent, choice):
    """Gives the first reply, which is asked for with `choice`."""
    agent.say("Q")
    agent.fields = CHOICES[type(agent)][choice]
    reply = await agent.turn()
    agent.answer(["done"]) if agent.call_ids else agent.say("R")
    agent.fields = {}
    await agent.turn()
    return reply


@every_format
@plain_and_streamed
@pytest.mark.parametrize("choice", ["required", "named"])
async def test_a_required_call_is_begun_for_the_model_in_tokens_that_do_not_train(agent_class, stream, choice):
    async with served(['"command": "ls"}}</tool_call>', "ok"], agent_class, stream) as (agent, session, engine):
        assert (await two_turns(agent, choice))[1:3] == ("", [LS])
    assert engine.prompts()[0].endswith('assistant\n<tool_call>{"name": "bash", "arguments": {')
    assert engine.prompts()[1].startswith(engine.prompts()[0]) and len(session.tree.leaves()) == 1
    assert_trains_what_was_sampled(session.tree, engine.sampled["e"])


async def test_the_model_chooses_which_of_several_tools_is_the_required_one():
    async with served(['edit", "arguments": {}}</tool_call>'], ChatAgent) as (agent, _, engine):
        done = await agent.complete(model="m", messages=[user("Q")], tools=TOOLS, tool_choice="required")
    assert engine.prompts()[0].endswith('<tool_call>{"name": "')
    assert done.choices[0].message.tool_calls[0].function.name == "edit"


@every_format
async def test_no_call_is_returned_when_none_is_allowed(agent_class):
    async with served([call("{}"), "ok"], agent_class) as (agent, session, _):
        assert (await two_turns(agent, "none"))[1:3] == (call("{}"), [])
    assert len(session.tree.leaves()) == 1


@every_format
@pytest.mark.parametrize(("more", "branches"), [("", 1), (call('{"command": "rm"}'), 2)])
async def test_without_parallel_calls_the_harness_and_the_next_prompt_get_only_the_first(agent_class, more, branches):
    async with served([call('{"command": "ls"}') + more, "ok"], agent_class) as (agent, session, engine):
        assert (await two_turns(agent, "single"))[2] == [LS]
    assert '"ls"' in engine.prompts()[1] and '"rm"' not in engine.prompts()[1]
    assert len(session.tree.leaves()) == branches
    assert_trains_what_was_sampled(session.tree, engine.sampled["e"])


@plain_and_streamed
async def test_each_of_n_replies_is_a_branch_that_can_be_continued(stream):
    async with served(["<think>1</think>A", "<think>2</think>B", "C", "ok"], ChatAgent, stream) as served_by:
        agent, session, engine = served_by
        done = await agent.complete(model="m", messages=[user("Q")], n=3)
        await agent.complete(model="m", messages=[user("Q"), {"role": "assistant", "content": "B"}, user("R")])
    assert [(choice.index, choice.message.content) for choice in done.choices] == list(enumerate("ABC"))
    assert done.usage.completion_tokens == len(engine.sampled["e"]) - len("ok.")
    assert len({request.seed for request in engine.requests}) == 4
    assert "<think>2</think>B" in engine.prompts()[3] and len(session.tree.leaves()) == 3
    assert_trains_what_was_sampled(session.tree, engine.sampled["e"])


async def test_the_relay_passes_the_choice_on():
    choices = [fields | {"tools": TOOLS} for fields in CHOICES[ChatAgent].values()]
    async with relayed(answer=lambda _: "ok") as (_, endpoint, theirs):
        for fields in choices:
            await ask(endpoint, "Q", **fields)
    assert [{name: sent[name] for name in own} for sent, own in zip(theirs.requests, choices, strict=True)] == choices


CHAT, RESPONSES = ("chat/completions", {"messages": [user("Q")]}), ("responses", {"input": "Q"})
MESSAGES = ("messages", CHAT[1])
FORMAT = {"type": "json_schema", "schema": SCHEMA}
REFUSED = [
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format is not supported: constrained decoding"),
    (RESPONSES, {"text": {"format": FORMAT}}, "text.format is not supported: constrained decoding"),
    (MESSAGES, {"output_config": {"format": FORMAT}}, "output_config.format is not supported: constrained decoding"),
    (CHAT, {"tool_choice": "required"}, "tool_choice: a call is required, but the request offers no tools"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x' is not one of"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice: 'allowed_tools' is not"),
    (CHAT, {"tools": [{"function": {}}], "tool_choice": "required"}, "'name' is missing"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools of type 'custom'"),
    (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice: 'web_search' is not"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice: the field 'name' is missing"),
    (CHAT, {"n": 0}, "n: "),
    (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
    (CHAT, {"presence_penalty": 1.5}, "presence_penalty"),
    (CHAT, {"logprobs": True}, "logprobs"),
    (CHAT, {"functions": [FUNCTION]}, "Send tools"),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "generator.gateway"),
    (RESPONSES, {"truncation": "auto"}, "never shortens"),
    (RESPONSES, {"context_management": [{"type": "compaction"}]}, "never shortens"),
    (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "never shortens"),
    (MESSAGES, {"mcp_servers": [{}]}, "only a provider"),
]
SERVED = [
    (CHAT, {"response_format": {"type": "text"}, "presence_penalty": 0, "repetition_penalty": 1.0, "logprobs": False}),
    # As Codex and Claude Code send them.
    (RESPONSES, {"reasoning": {"effort": "high"}, "include": ["reasoning.encrypted_content"], "client_metadata": {}}),
    (MESSAGES, {"output_config": {"effort": "high"}, "context_management": {"edits": [{"type": "clear_thinking_1"}]}}),
]


async def answers(requests):
    async with served(["ok"], ChatAgent) as (agent, session, _), create_client() as client:
        found = []
        for (path, body), fields, *_ in requests:
            async with client.post(f"{agent.client.base_url}{path}", json=body | fields) as response:
                found.append((response.status, json.loads(await response.text()).get("error")))
    assert session.failure is None
    return found


async def test_what_would_not_train_exactly_is_refused_with_the_reason():
    for (*_, reason), (status, error) in zip(REFUSED, await answers(REFUSED), strict=True):
        assert status == 400 and reason in error["message"], reason


async def test_defaults_and_what_harnesses_send_unasked_are_served_in_silence(caplog):
    assert await answers(SERVED) == [(200, None)] * len(SERVED)
    assert "WARNING" not in caplog.text


async def test_an_unknown_field_is_named_once(caplog):
    assert await answers([(CHAT, {"of_next_year": 1})] * 2) == [(200, None)] * 2
    assert caplog.text.count("'of_next_year'") == 1
