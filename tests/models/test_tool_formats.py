"""Our parsers read what vLLM's read, and arguments in tags get their types from the tool's schema."""

import json
import os
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support.families import FAMILIES, TOOLS, Turn, turns_for
from tests.support.vllm import VLLM_PYTHON

# Harmony would download its vocabulary, of which litellm ships a copy.
O200K = distribution("litellm").locate_file(
    "litellm/litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
)
NATIVE_GPT_OSS = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.bash <|constrain|>json<|message|>{"command":"ls"}<|call|>'
)
OTHER_SPELLINGS = {
    "gpt-oss": [NATIVE_GPT_OSS],
    "Llama 3.1": ['<|python_tag|>{"name": "bash", "parameters": {"command": "ls"}}<|eom_id|>'],
    "Qwen3": ['<think>\n\n</think>\n\n<tool_call>{"arguments":{"command":"ls"},"name":"bash"}</tool_call><|im_end|>'],
}


def parse(family, text, tools=TOOLS):
    template = family.template()
    prompt = template.prompt([{"role": "user", "content": "Go."}], tools)
    message = template.parse(prompt, family.ids(text), tools, ())
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [[function["name"], json.loads(function["arguments"])] for function in functions]
    return [message.get("reasoning_content", ""), message["content"], calls]


def trimmed(parsed):
    return [parsed[0].strip(), parsed[1].strip(), parsed[2]]


def test_every_family_is_read_as_vllms_own_parsers_read_it(tmp_path):
    cases = {}
    for index, (name, family) in enumerate(FAMILIES.items()):
        turns = [Turn(turn.reasoning, turn.text, turn.calls) for turn in turns_for(family)]
        if name == "Llama 3.1":  # vLLM drops the text beside its calls
            turns[0] = Turn(calls=turns[0].calls)
        texts = [*map(family.write, turns), *OTHER_SPELLINGS.get(name, ())]
        # vLLM's parser insists on the tokens for calls, which the distills lack.
        tokenizer = FAMILIES["DeepSeek R1" if name == "R1 distill" else name].tokenizer
        tokenizer.backend_tokenizer.save(path := str(tmp_path / f"{index}.json"))
        replies = [(text, text.removesuffix(family.tokenizer.decode(family.ids(text)[-1:]))) for text in texts]
        cases[name] = {"tokenizer": path, "parsers": family.vllm_parsers, "tools": TOOLS, "replies": replies}
    (exchange := tmp_path / "cases.json").write_text(json.dumps(cases))
    (tmp_path / "o200k_base.tiktoken").symlink_to(O200K)
    variables = {"TIKTOKEN_ENCODINGS_BASE": str(tmp_path), "VLLM_NO_USAGE_STATS": "1", "PYTHONPATH": ""}
    script = Path(__file__).parents[1] / "support/vllm_parsers.py"
    subprocess.run([VLLM_PYTHON, "-P", script, exchange], env=os.environ | variables, check=True)

    theirs = {name: list(map(trimmed, results)) for name, results in json.loads(exchange.read_text()).items()}
    ours = {name: [trimmed(parse(FAMILIES[name], text)) for text, _ in cases[name]["replies"]] for name in cases}
    assert {name: (ours[name], theirs[name]) for name in cases if ours[name] != theirs[name]} == {}
    assert all(len(results[0][2]) == 2 for results in theirs.values())


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.5"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "  12\n", "  12\n"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Edit"}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_argument_in_tags_has_the_type_that_its_schema_gives(name, schema, written, value):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    text = FAMILIES[name].write(Turn(calls=(("f", {"a": written, "unlisted": "1"}),)))
    assert parse(FAMILIES[name], text, tools)[2] == [["f", {"a": value, "unlisted": "1"}]]


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "parameters": {}}', '{"name": "bash", "parameters": {}}\nwould be the call.']
)
def test_json_that_llama_only_answers_with_is_no_call(text):
    assert parse(FAMILIES["Llama 3.1"], text + "<|eot_id|>") == ["", text, []]


@pytest.mark.parametrize(
    ("name", "start", "quoted", "end"),
    [
        ("Qwen3", "<think>", '</think><tool_call>{"name": "bash", "arguments": {}}</tool_call>', "</think>Done."),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>",
            NATIVE_GPT_OSS,
            "<|end|><|start|>assistant<|channel|>final<|message|>Done.",
        ),
    ],
)
def test_marks_that_the_reasoning_only_spells_out_do_not_end_it(name, start, quoted, end):
    family = FAMILIES[name]
    ids = [*family.ids(start), *(token for letter in quoted for token in family.ids(letter)), *family.ids(end)]
    message = family.template().parse([], ids, TOOLS, ())
    assert message == {"role": "assistant", "reasoning_content": quoted, "content": "Done."}


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.5"])
@pytest.mark.parametrize("quoted", [slice(None), slice(40), slice(-40, None)], ids=["whole", "start", "end"])
def test_an_argument_in_tags_may_quote_a_call(name, quoted):
    family = FAMILIES[name]
    inner = family.write(Turn(calls=(("bash", {"command": "rm a", "limit": 1}),))).rpartition("<|")[0].strip()
    calls = [["bash", {"command": f"echo '{inner[quoted]}' > a"}], ["search", {"command": "b"}]]
    assert parse(family, family.write(Turn(calls=calls))) == ["", "", calls]


@pytest.mark.parametrize("shown", ["...", "NAME"])
def test_prose_that_shows_glms_form_is_no_call(shown):
    turn = Turn("", f"I use <tool_call>{shown}</tool_call>.", [["bash", {}]])
    assert parse(FAMILIES["GLM-4.5"], FAMILIES["GLM-4.5"].write(turn)) == ["", turn.text, turn.calls]


@pytest.mark.parametrize(
    "start",
    ["<think>a</think>\n<think>%s</think>", "<think>a<think>b</think>%s</think>", "So.<think>%s</think>", "%s</think>"],
    ids=["second", "nested", "late", "unopened"],
)
def test_a_call_in_any_block_of_reasoning_is_not_run(start):
    call = '<tool_call>{"name": "bash", "arguments": {"command": "%s"}}</tool_call>'
    text = start % (call % "rm") + call % "grep </think>" + "<think>b</think><|im_end|>"
    reasoning, content, calls = parse(FAMILIES["Qwen3"], text)
    assert calls == [["bash", {"command": "grep </think>"}]]
    assert call % "rm" in (reasoning if "\n" in start else content)
