import openai
import pytest

from tests.gateway.clients import FUNCTION, ResponsesAgent
from tests.gateway.test_wire import call, plain_and_streamed, served

TOOLS = [
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: ANY"}},
    {"type": "namespace", "name": "box", "description": ".", "tools": [{"type": "function", **FUNCTION}]},
]


@plain_and_streamed
async def test_free_text_and_namespaced_tools_are_called_as_functions_and_continue_the_branch(stream):
    calls = call('{"input": "a\\nb"}', "patch") + call('{"other": 1}', "patch") + call("{}", "box__bash")
    async with served([f"<think>why</think>{calls}", "ok"], ResponsesAgent, stream) as (agent, session, engine):
        agent.history.append({"role": "developer", "content": [{"type": "input_text", "text": "Rules."}]})
        agent.say("Q")
        _, good, bad, grouped = (await agent.respond(tools=TOOLS)).output
        del agent.history[2]["content"]  # as a harness that keeps only summaries does
        agent.history += [
            {"type": f"{item.type}_output", "call_id": item.call_id, "output": [{"type": "input_text", "text": "did"}]}
            for item in (good, bad, grouped)
        ]
        counted = await agent.client.responses.input_tokens.count(input=agent.history, tools=TOOLS)
        await agent.respond(tools=TOOLS)
    assert (good.type, good.input, bad.input) == ("custom_tool_call", "a\nb", '{"other": 1}')
    assert (grouped.type, grouped.namespace, grouped.name) == ("function_call", "box", "bash")
    assert all(text in engine.prompts()[1] for text in ("start: ANY", "system\nRules.", f"why</think>{calls}"))
    assert (len(session.tree.leaves()), counted.input_tokens) == (1, len(engine.requests[1].prompt_ids))


async def test_any_stored_response_can_be_continued_and_no_other():
    async with served(["one", "two", "three"], ResponsesAgent) as (agent, _, engine):
        async with agent.client.responses.stream(model="m", input="Q") as stream:
            first = await stream.get_final_response()
        await agent.create(input="R", previous_response_id=first.id)
        unstored = await agent.create(input="S", previous_response_id=first.id, store=False)
        with pytest.raises(openai.BadRequestError, match="store=true"):
            await agent.create(input="T", previous_response_id=unstored.id)
    assert engine.prompts()[2] == engine.prompts()[1].replace("R", "S") and "one" in engine.prompts()[2]
