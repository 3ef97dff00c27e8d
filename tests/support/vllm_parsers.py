"""Parses replies with vLLM's own parsers. Its interpreter runs this on a JSON file, which gets the results."""

import json
import sys
from pathlib import Path

from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser.parser_manager import ParserManager


def parsed(family):
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=family["tokenizer"])
    tool_parser, reasoning_parser = family["parsers"]
    is_harmony = tool_parser == "openai"
    parser_class = ParserManager.get_parser(tool_parser, reasoning_parser, True, is_harmony=is_harmony)
    request = ChatCompletionRequest(messages=[], model="m", tools=family["tools"], tool_choice="auto")
    for whole, text in family["replies"]:
        ids = get_encoding().encode(whole, allowed_special="all") if is_harmony else tokenizer.encode(whole)
        reasoning, content, calls = parser_class(tokenizer, request.tools).parse(text, request, True, ids)
        yield [reasoning or "", content or "", [[call.name, json.loads(call.arguments)] for call in calls or ()]]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    families = json.loads(path.read_text())
    path.write_text(json.dumps({name: list(parsed(family)) for name, family in families.items()}))
