"""The chat loop of verifiers' `null` harness, without the Python process that it starts for each turn."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from pydantic_core import from_json
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import connect_mcp, mcp_content_to_chat_content

__all__ = ["ChatHarness"]

type Json = dict[str, Any]

_MAX_DEPTH = 64


class _StoppedError(Exception):
    """A limit or one of the task's `@stop`s has ended the exchange."""


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        async with AsyncExitStack() as stack:
            http = aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout())
            await stack.enter_async_context(http)
            # Without a transport's timeout, a slow call is not sent again.
            servers = {name: {"url": url, "timeout": None} for name, url in mcp_urls.items()}
            async with asyncio.timeout(self.config.tool_timeout):
                tools = await connect_mcp({"mcpServers": servers}, stack)
            try:
                await _Chat(http, trace, tool_interception_url, self.config.tool_timeout, *tools).run(
                    f"{endpoint}/chat/completions", ctx.model, messages
                )
            except _StoppedError:
                return vf.ProgramResult(0, trace.stop_condition, "")
        return vf.ProgramResult(0, "", "")


class _Chat:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        trace: vf.Trace,
        gate_url: str | None,
        tool_seconds: float,
        schemas: list[Json],
        routes: dict[str, tuple[str, str]],
        servers: dict[str, Any],
    ) -> None:
        self._http = http
        self._trace = trace
        self._gate_url = gate_url
        self._tool_seconds = tool_seconds
        self._schemas = schemas
        self._routes = routes
        self._servers = servers

    async def run(self, url: str, model: str, messages: list[Json]) -> None:
        request = {"model": model, "messages": messages} | ({"tools": self._schemas} if self._schemas else {})
        while True:
            reply = (await self._post(url, request))["choices"][0]["message"]
            messages.append(reply)
            if not reply.get("tool_calls"):
                return
            messages += [bound_tool_message(await self._answer(call)) for call in reply["tool_calls"]]

    async def _post(self, url: str, body: Json) -> Json:
        async with self._http.post(url, json=body) as response:
            text = await response.text()
        if self._trace.stop_condition:
            raise _StoppedError
        if not response.ok:
            raise RuntimeError(f"HTTP {response.status}: {text}")
        answer: Json = json.loads(text)
        return answer

    async def _answer(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self._gate_url:
            verdict = await self._post(self._gate_url, {"tool_call_id": call["id"], "name": name})
            if verdict["action"] == "deny":
                return dict(verdict["message"])
        return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": await self._call(name, arguments)}

    async def _call(self, name: str, text: str) -> Any:
        if name not in self._routes:
            return f"error: there is no tool {name!r}. The tools are: {', '.join(self._routes)}"
        try:
            arguments = from_json(text or "{}", allow_inf_nan=False)  # as strict as the tool's server
        except ValueError as error:
            return f"error: the arguments are not valid JSON: {error}"
        if not isinstance(arguments, dict) or _depth(arguments) > _MAX_DEPTH:
            return f"error: the arguments must be a JSON object, at most {_MAX_DEPTH} levels deep"
        server, tool = self._routes[name]
        try:
            async with asyncio.timeout(self._tool_seconds):
                return await self._servers[server].run(lambda client: _result(client, tool, arguments))
        except TimeoutError:
            self._trace.record_timeout("agent")
            raise _StoppedError from None


async def _result(client: Any, tool: str, arguments: Json) -> Any:
    from mcp import MCPError, types  # slow, and most environments have no tools

    try:
        result = await client.call_tool(tool, arguments)
    except MCPError as error:
        # Some servers report a tool's exception as an internal error, and the client reports an HTTP error as one.
        is_servers = error.code == types.INTERNAL_ERROR and error.message != "Server returned an error response"
        if error.code != types.INVALID_PARAMS and not is_servers:
            raise
        return f"error: {error}"
    content = mcp_content_to_chat_content(result.content)
    is_unmarked = result.is_error and isinstance(content, str) and not content.lower().startswith("error")
    return f"error: {content}" if is_unmarked else content


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)
