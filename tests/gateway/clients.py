"""One small agent for each official client. Each sends back what its client gave it, and checks every answer's type."""

import json
import ssl
from contextlib import asynccontextmanager

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

SYSTEM = "Be brief."
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
FUNCTION = {"name": "bash", "description": "Runs it.", "parameters": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is slow


class Agent:
    """`turn` gives a reply as (reasoning, text, [(name, arguments)], was_cut, prompt tokens, reply tokens)."""

    package, client_class = openai, openai.AsyncOpenAI

    def __init__(self, client, stream):
        self.client, self.stream, self.history, self.call_ids = client, stream, [], []
        self.fields = {}  # added to the request of each turn

    @classmethod
    @asynccontextmanager
    async def at(cls, base_url, stream=False):
        http = cls.package.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES, event_hooks={"response": [cls._check]})
        options = {"http_client": http, "max_retries": 0, "timeout": None}  # by default, 5 s to connect
        async with cls.client_class(base_url=base_url, api_key="unused", **options) as client:
            yield cls(client, stream)

    @classmethod
    async def _check(cls, response):
        """The clients build their types without validating them."""
        if response.status_code != 200 or response.url.path.endswith("_tokens"):
            return
        text = (await response.aread()).decode()
        if not response.headers["content-type"].startswith("text/event-stream"):
            cls.whole.model_validate_json(text, strict=True)
        for line in text.splitlines():
            if line.startswith("data: {") and line != 'data: {"type": "ping"}':  # which the client skips
                cls.event.validate_json(line.removeprefix("data: "), strict=True)

    def say(self, text):
        self.history.append({"role": "user", "content": text})


class ChatAgent(Agent):
    whole, event = ChatCompletion, TypeAdapter(ChatCompletionChunk)

    async def complete(self, **request):
        if not self.stream:
            return await self.client.chat.completions.create(**request)
        async with self.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            try:
                return await stream.get_final_completion()
            except openai.LengthFinishReasonError as error:  # the helper's way with any reply that was cut short
                return error.completion

    async def turn(self):
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        done = await self.complete(
            model="m", messages=messages, tools=[{"type": "function", "function": FUNCTION}], **self.fields
        )
        message, calls = done.choices[0].message, done.choices[0].message.tool_calls or []
        self.history.append(message.model_dump(exclude_none=True))
        self.call_ids = [call.id for call in calls]
        return (
            getattr(message, "reasoning_content", None) or "",
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            done.choices[0].finish_reason == "length",
            done.usage.prompt_tokens,
            done.usage.completion_tokens,
        )

    def answer(self, results):
        for call_id, text in zip(self.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})


class ResponsesAgent(Agent):
    whole, event = Response, TypeAdapter(ResponseStreamEvent)

    async def create(self, **request):
        if not self.stream:
            return await self.client.responses.create(model="m", **request)
        async with self.client.responses.stream(model="m", **request) as stream:
            events = [event async for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        output = events[-1].response.output
        pieces = [
            i.content[0].text if hasattr(i, "content") else getattr(i, "arguments", None) or i.input for i in output
        ]
        assert [event.delta for event in events if event.type.endswith(".delta")] == pieces
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [item.id for item in output]
        return events[-1].response

    async def respond(self, **request):
        response = await self.create(input=self.history, store=False, **request)
        self.history += [item.model_dump(exclude_none=True) for item in response.output]
        return response

    async def turn(self):
        response = await self.respond(
            instructions=SYSTEM, tools=[{"type": "function", "strict": False, **FUNCTION}], **self.fields
        )
        calls = [item for item in response.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        return (
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            response.status == "incomplete",
            response.usage.input_tokens,
            response.usage.output_tokens,
        )

    def answer(self, results):
        for call_id, text in zip(self.call_ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})


class ChainingAgent(ResponsesAgent):
    previous = openai.omit

    async def respond(self, **request):
        response = await self.create(input=self.history, previous_response_id=self.previous, **request)
        self.history, self.previous = [], response.id
        return response


class ReferringAgent(ResponsesAgent):
    async def respond(self, **request):
        response = await self.create(input=self.history, **request)
        self.history += [{"type": "item_reference", "id": item.id} for item in response.output]
        return response


class MessagesAgent(Agent):
    package, client_class = anthropic, anthropic.AsyncAnthropic
    whole, event = Message, TypeAdapter(RawMessageStreamEvent)

    async def create(self, **request):
        if not self.stream:
            return await self.client.messages.create(model="m", max_tokens=1, **request)
        async with self.client.messages.stream(model="m", max_tokens=1, **request) as stream:
            return await stream.get_final_message()

    def request(self):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(self.history)};"
        return {
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": SYSTEM, **CACHED}],
            "tools": [{"name": "bash", "input_schema": SCHEMA, "description": FUNCTION["description"], **CACHED}],
            "messages": self.history,
        }

    async def turn(self):
        message = await self.create(**self.request(), **self.fields)
        self.history.append(
            {"role": "assistant", "content": [b.model_dump(exclude_none=True) for b in message.content]}
        )
        calls = [block for block in message.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        assert (message.stop_reason == "tool_use") == bool(calls)
        return (
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            message.stop_reason == "max_tokens",
            message.usage.input_tokens,
            message.usage.output_tokens,
        )

    def answer(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": text}], **CACHED}
            for call_id, text in zip(self.call_ids, results, strict=True)
        ]
        self.history.append({"role": "user", "content": blocks})

    def say(self, text):
        if self.history and self.history[-1]["role"] == "user":
            self.history[-1]["content"].append({"type": "text", "text": text})
        else:
            self.history.append({"role": "user", "content": [{"type": "text", "text": text}]})
