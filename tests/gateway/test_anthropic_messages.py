import pytest

from skyrl_agent.models.chat_template import ChatTemplate
from tests.gateway.clients import MessagesAgent
from tests.gateway.test_session import user
from tests.gateway.test_wire import call, plain_and_streamed, served
from tests.support.models import TEMPLATE, tiny_tokenizer


@pytest.mark.parametrize("suffix", ["", "/v1"])
async def test_the_beta_client_counts_exactly_what_is_then_sampled_from_with_or_without_v1(suffix):
    async with served(["<think>why</think>ok"], MessagesAgent) as (agent, _, engine):
        agent.client.base_url = str(agent.client.base_url).removesuffix("/v1/") + suffix
        agent.say("Q")
        await agent.turn()
        agent.history += [user("R"), {"role": "system", "content": "A reminder."}]
        counted = await agent.client.beta.messages.count_tokens(model="m", **agent.request())
        await agent.client.beta.messages.create(model="m", max_tokens=1, **agent.request())
    assert [counted.input_tokens] == [len(request.prompt_ids) for request in engine.requests[1:]]
    assert "<think>why" in engine.prompts()[1] and "system\nA reminder." in engine.prompts()[1]


@plain_and_streamed
async def test_a_stop_sequence_is_named_and_thinking_can_be_hidden(stream):
    async with served(["<think>why</think>one END"], MessagesAgent, stream) as (agent, _, _):
        message = await agent.create(messages=[user("Q")], stop_sequences=["X", "END"], thinking={"type": "disabled"})
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    assert [block.text for block in message.content] == ["one "]


@pytest.mark.parametrize("arguments", ['"ls"', "[1]", '{"x": NaN}', '{"x": "\\ud800"}'])
async def test_arguments_that_are_no_strict_object_reach_the_harness_and_do_not_branch(arguments):
    async with served([call(arguments), "ok"], MessagesAgent, True) as (agent, session, _):
        agent.say("Q")
        assert list((await agent.turn())[2][0][1]) == ["malformed_arguments"]
        agent.answer(["no"])
        await agent.turn()
    assert len(session.tree.leaves()) == 1


async def test_defaults_that_a_harness_fills_in_do_not_branch_but_a_later_edit_does():
    async with served([call('{"command": "long"}'), "ok"], MessagesAgent) as (agent, session, engine):
        agent.say("Q")
        await agent.turn()
        arguments = agent.history[1]["content"][0]["input"]
        arguments["replace_all"] = False
        agent.answer(["done"])
        for _ in range(2):
            await agent.turn()
            agent.say("R")
        assert len(session.tree.leaves()) == 1
        arguments["command"] = "elided"
        await agent.turn()
    assert len(session.tree.leaves()) == 2 and "elided" in engine.prompts()[-1]


def test_a_template_that_takes_one_system_message_gets_later_ones_as_the_users():
    check = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('only first') }}{% endfor %}"
    strict, lenient = (ChatTemplate(tiny_tokenizer(text + TEMPLATE), []) for text in (check, ""))
    first, second, late, both = ({"role": "system", "content": text} for text in ("A", "B", "C", "A\n\nB"))
    assert strict.prompt([first, second, user("Q"), late], ()) == lenient.prompt([both, user("Q\n\nC")], ())


async def test_a_reply_that_comes_back_as_a_message_for_each_block_does_not_branch():
    async with served([f"<think>why</think>Searching.{call('{}')}", "ok"], MessagesAgent) as (agent, session, engine):
        agent.say("Q")
        await agent.turn()
        agent.history[1:] = [{"role": "assistant", "content": [block]} for block in agent.history[1]["content"]]
        agent.answer(["found"])
        agent.history[-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "grep"}]
        await agent.turn()
    assert len(session.tree.leaves()) == 1 and "<tool_response>grep" in engine.prompts()[1]
