"""Turns messages into token ids with the model's own chat template, a whole prompt or only what follows a reply."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from skyrl_agent.episode import Message
from skyrl_agent.models.messages import InvalidRequestError, decoded_arguments, encodable, parse_reply

INSTRUCTIONS = """You can call these tools:
{tools}

Call one by writing exactly this form:
<tool_call>
{{"name": "TOOL NAME", "arguments": {{"ARGUMENT NAME": "VALUE"}}}}
</tool_call>"""


type Tools = Sequence[dict[str, Any]]

# Random, so that no text can contain them; letters and digits, so that they pass through any template filter.
_REPLY_MARK = "r" + secrets.token_hex(12)
_PLAIN_MARK = "p" + secrets.token_hex(12)


class ChatTemplate:
    """Encodes messages and parses replies for one model, with its own template and tokenizer."""

    def __init__(self, tokenizer: Any, stop_ids: Iterable[int], variables: Mapping[str, Any] | None = None) -> None:
        self.stop_ids = frozenset(stop_ids)
        self.on_tools: Callable[[], None] | None = None
        """Called once, when a request first offers tools."""
        self.reasoning_marks: tuple[str, str] | None = ("<think>", "</think>")
        self._tokenizer = tokenizer
        self._variables = dict(variables or {})
        added = tokenizer.added_tokens_decoder
        markup = {i: t for i, t in added.items() if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content)}
        self._markup_ids = frozenset(markup)
        self._special_text = _any_of(token.content for token in markup.values() if token.special)
        self._markup_text = _any_of(token.content for token in markup.values())
        self._stop_text = _any_of(self.decode([token]) for token in self.stop_ids)
        self.has_own_tool_calls = self._round_trips_a_tool_call()

    def prompt(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        """The ids of a whole conversation, up to where the model's reply begins."""
        if tools and self.on_tools:
            self.on_tools()
            self.on_tools = None
        return self._encode(self._render(messages, tools))

    def continuation(self, reply: Message, last_id: int, messages: Sequence[Message], tools: Tools) -> list[int]:
        """The ids from the end of a sampled `reply`, whose last token is `last_id`, over `messages` to the next reply.

        The history is never rendered again: templates rewrite it, and the cost would grow with every turn.
        """
        stand_in: Message = {"role": "assistant", "content": _REPLY_MARK}
        if calls := reply.get("tool_calls"):
            arguments = json.dumps({"mark": _REPLY_MARK})
            stand_in["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": arguments}} for call in calls
            ]
        text = self._render([{"role": "user", "content": "."}, stand_in, *messages], tools)
        _, found, text = text.rpartition(_REPLY_MARK)
        if not found:
            raise ValueError("the model's chat template leaves earlier replies out of the prompt")
        if end_of_turn := self._stop_text.search(text):
            text = text[end_of_turn.start() :]
        ids = self._encode(text)
        # A reply that was cut short never sampled its end of turn, so the template's one stays.
        return ids[1:] if last_id in self.stop_ids and ids[:1] == [last_id] else ids

    def reply(self, message: Message, tools: Tools) -> list[int]:
        """The ids that the model would have to sample to give `message`, with its end of turn."""
        question: Message = {"role": "user", "content": "."}
        prompt = self._render([question], tools)
        is_thinking = prompt.rstrip().endswith("<think>")
        said = message | parse_reply(message["content"], starts_in_reasoning=False, has_tools=False)
        reasoning = said.pop("reasoning_content", "")
        # Templates differ in which turns keep their reasoning, so it is put in here.
        if is_thinking or (reasoning and not prompt.rstrip().endswith("</think>")):
            opening = (
                "<think>\n" * (not is_thinking) + _marked(reasoning.strip("\n"), self._special_text) + "\n</think>\n\n"
            )
        else:
            bare = self._render([question, {"role": "assistant", "content": _REPLY_MARK}], tools)
            opening = bare.partition(_REPLY_MARK)[0].removeprefix(prompt) if bare.startswith(prompt) else ""
        text = self._render([question, said | {"content": _REPLY_MARK}, question], tools)
        text = text.partition(_REPLY_MARK)[2]
        if not (end_of_turn := self._stop_text.search(text)):
            raise ValueError("the model's chat template does not end a reply with a token that the model stops at")
        text = text[: end_of_turn.end()]
        content = _marked(said["content"], self._special_text)
        return self._encode(opening + (content + text if content else text.lstrip("\n")))

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._tokenizer.backend_tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return text

    def parse(
        self,
        prompt_ids: Sequence[int],
        reply_ids: Sequence[int],
        tools: Tools,
        stop: Sequence[str],
        *,
        keeps_stop: bool = False,
    ) -> Message:
        """Turn sampled ids into an assistant message."""
        return parse_reply(
            self.decode(reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids),
            starts_in_reasoning=self.decode(prompt_ids[-8:]).rstrip().endswith("<think>"),
            has_tools=bool(tools),
            stop_texts=stop,
            keeps_stop=keeps_stop,
        )

    def answer_text(self, prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> str:
        """The sampled text that follows the reasoning, which is empty until the reasoning has ended."""
        text: str = self.parse(prompt_ids, reply_ids, (), ())["content"]
        return text

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        marked = []
        after_reply = False
        for message in messages:
            after_reply |= message["role"] == "assistant"
            # A prompt may name tags such as <think>, which some models have tokens for. An observation may not.
            is_observation = after_reply and message["role"] != "assistant"
            marked.append(_marked(message, self._markup_text if is_observation else self._special_text))
        if not self.has_own_tool_calls:
            marked, tools = with_tools_as_text(marked, tools), ()
        try:
            with suppress(TemplateError):
                return self._apply(marked, tools)
            # Some templates insist that roles alternate, and a dropped reply leaves two user messages in a row.
            # Others take only one system message, at the start.
            return self._apply(_with_runs_joined(marked), tools)
        except TemplateError as error:
            raise InvalidRequestError(f"the model's chat template refuses these messages: {error}") from error

    def _apply(self, messages: Sequence[Message], tools: Tools) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [_with_decoded_arguments(message) for message in messages],
            tools=list(tools) or None,
            add_generation_prompt=True,
            tokenize=False,
            **self._variables,
        )
        return encodable(text)

    def _encode(self, marked_text: str) -> list[int]:
        """Encode as the tokenizer would, except that a marked control token is spelled out as ordinary text."""
        pieces = marked_text.split(_PLAIN_MARK)
        text = "".join(pieces)
        if len(pieces) == 1:
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        marks, position = set(), 0
        for piece in pieces[:-1]:
            position += len(piece)
            marks.add(position)
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids: list[int] = []
        for token, (start, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            if token in self._markup_ids and not marks.isdisjoint(range(start + 1, end)):
                # In two parts, since some vocabularies also hold the whole as an ordinary entry.
                for part in (text[start : end - 1], text[end - 1 : end]):
                    ids += self._plain_tokenizer.encode(part, add_special_tokens=False).ids
            else:
                ids.append(token)
        return ids

    @cached_property
    def _plain_tokenizer(self) -> Any:
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(description | {"added_tokens": [], "padding": None, "truncation": None}))

    def _round_trips_a_tool_call(self) -> bool:
        function = {"name": _REPLY_MARK, "description": ".", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call12345", "type": "function", "function": {"name": _REPLY_MARK, "arguments": '{"a": 1}'}}
        messages: list[Message] = [
            {"role": "user", "content": "."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": ".", "tool_call_id": "call12345"},
        ]
        try:
            text = self._apply(messages, [{"type": "function", "function": function}])
        except (TemplateError, TypeError):
            return False
        parsed = parse_reply(text, starts_in_reasoning=False, has_tools=True).get("tool_calls", ())
        return any(found["function"] == call["function"] for found in parsed)


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Describe tools and calls as text, for a template with no form of tool call that we can parse.

    The same conversation in system, user and assistant messages that hold only content.
    """
    plain: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            calls = [_call_text(call["function"]) for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        elif previous_role == "tool":  # some templates insist that roles alternate
            plain[-1]["content"] += "\n" + _response_text(message)
        else:
            plain.append({"role": "user", "content": _response_text(message)})
        previous_role = message["role"]
    if tools:
        listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, INSTRUCTIONS.format(tools=listing)])})
    return plain


def _call_text(function: dict[str, str]) -> str:
    call = {"name": function["name"], "arguments": decoded_arguments(function["arguments"])}
    return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"


def _response_text(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _marked(value: Any, control_text: re.Pattern[str]) -> Any:
    """`value` with a mark inside each piece of text that would be encoded as a control token."""
    if isinstance(value, str):
        return control_text.sub(lambda match: match[0][0] + _PLAIN_MARK + match[0][1:], value)
    if isinstance(value, list):
        return [_marked(item, control_text) for item in value]
    if isinstance(value, dict):
        return {key: _marked(item, control_text) for key, item in value.items()}
    return value


def _with_runs_joined(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] != message["role"] == "system":
            message = message | {"role": "user"}
        if joined and joined[-1]["role"] == message["role"] in ("user", "system"):
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined


def _with_decoded_arguments(message: Message) -> Message:
    """Decode each call's arguments, which OpenAI's form has as JSON text and templates expect as an object."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": decoded_arguments(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
