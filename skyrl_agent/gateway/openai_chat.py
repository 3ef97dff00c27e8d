"""Translates OpenAI's chat completions to and from a session."""

import json
import secrets
import time
from collections.abc import Iterator
from functools import partial

from pydantic import BaseModel, Field

from skyrl_agent.episode import Message
from skyrl_agent.gateway.fields import read
from skyrl_agent.gateway.session import BaseSession, ContextOverflowError, Reply, SessionClosedError
from skyrl_agent.gateway.wire import Answer, Json, Stream, ToolChoice, reading, unservable_tool

_MOST_CHOICES = 128  # OpenAI's own limit


class _ChatRequest(BaseModel):
    messages: list[Message] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool | None = None
    """vLLM's name for keeping the stop text in the reply."""
    stream: bool | None = None
    stream_options: Json | None = None
    n: int | None = Field(default=None, ge=1, le=_MOST_CHOICES)


def answer(session: BaseSession, body: bytes, model: str) -> Answer:
    request = read(_ChatRequest, body)
    stop = [text for text in ([request.stop] if isinstance(request.stop, str) else request.stop or ()) if text]
    tools, keeps_stop = request.tools or [], bool(request.include_stop_str_in_output)
    for tool in tools:
        if tool.get("type", "function") != "function":
            raise unservable_tool(tool["type"])
    ask = partial(session.reply, request.messages, tools, stop, keeps_stop=keeps_stop, choice=_tool_choice(request))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def complete() -> Json:
        return head | _completion(await session.repeat(ask, request.n or 1))

    return Answer(complete, _stream(request, head) if request.stream else None)


def refusal(error: Exception) -> Json:
    codes = {SessionClosedError: "episode_over", ContextOverflowError: "context_length_exceeded"}
    code = codes.get(type(error), "invalid_request")
    return {"error": {"message": str(error), "type": "invalid_request_error", "param": None, "code": code}}


def _tool_choice(request: _ChatRequest) -> ToolChoice:
    mode, name = request.tool_choice or "auto", None
    with reading("tool_choice"):
        if isinstance(mode, dict):
            mode, name = ("required", mode["function"]["name"]) if mode["type"] == "function" else (mode["type"], None)
        return ToolChoice.of(mode, name, request.tools or (), is_parallel=request.parallel_tool_calls is not False)


def _completion(replies: list[Reply]) -> Json:
    prompt_tokens, reply_tokens = replies[0].prompt_tokens, sum(reply.reply_tokens for reply in replies)
    return {
        "object": "chat.completion",
        "choices": [
            {"index": index, "message": reply.message, "finish_reason": _finish_reason(reply)}
            for index, reply in enumerate(replies)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
        },
    }


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.was_cut else "tool_calls" if "tool_calls" in reply.message else "stop"


def _stream(request: _ChatRequest, head: Json) -> Stream:
    head = head | {"object": "chat.completion.chunk", "choices": [], "usage": None}

    def chunk(index: int, delta: Json, finish_reason: str | None = None) -> Json:
        return head | {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}

    def events(completion: Json) -> Iterator[Json]:
        for index, choice in enumerate(completion["choices"]):
            message = choice["message"]
            for part in ("reasoning_content", "content"):
                if message.get(part):
                    yield chunk(index, {part: message[part]})
            for number, call in enumerate(message.get("tool_calls", ())):
                yield chunk(index, {"tool_calls": [{"index": number} | call]})
            yield chunk(index, {}, choice["finish_reason"])
        if (request.stream_options or {}).get("include_usage"):
            yield head | {"usage": completion["usage"]}

    return Stream(
        opening=[chunk(index, {"role": "assistant", "content": ""}) for index in range(request.n or 1)],
        heartbeat=chunk(0, {"content": ""}),
        events=events,
        failure=lambda body: [body],
        encode=lambda event: f"data: {json.dumps(event)}\n\n",
        ending="data: [DONE]\n\n",
    )
