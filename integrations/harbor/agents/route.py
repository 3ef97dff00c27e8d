"""A way from inside a sandbox to one episode's address. It adds the secret itself, so the sandbox never holds it."""

import asyncio
import logging
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import aiohttp
from aiohttp import web

PORT = 28471
"""On the sandbox's own loopback. It is below the ports that the kernel hands out, and no well-known server's."""
ADDRESS = f"http://127.0.0.1:{PORT}/v1"

# Nothing else of a request's line or headers is passed on.
_CALL = re.compile(
    r"(?:GET /v1/(models|responses)"
    r"|POST /v1/(chat/completions|responses(?:/input_tokens)?|(?:v1/)?messages(?:/count_tokens)?))"
    r"(?:\?.*)?"
)
# The model's own commands can call too, and must not use up the trainer's memory or descriptors.
_MAX_CONNECTIONS = 32
_MAX_BODY_BYTES = 2**24

_silent = logging.Logger(__name__, logging.CRITICAL + 1)  # or each malformed request would print a traceback


@asynccontextmanager
async def routed(listener: socket.socket, base_url: str) -> AsyncIterator[None]:
    """Serves on `listener` within the block. Then it breaks off every call in flight."""
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as client:
        forward = partial(_forward, client, base_url)
        server = web.Server(forward, handler_cancellation=True, access_log=None, logger=_silent)
        accepting = asyncio.create_task(_accept(listener, server))
        try:
            yield
        finally:
            accepting.cancel()
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await asyncio.wait([accepting])


async def _accept(listener: socket.socket, server: web.Server) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        if len(server.connections) < _MAX_CONNECTIONS:
            with suppress(OSError):  # such as a caller that has gone again
                connection, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(server, connection)
                continue
        await asyncio.sleep(0.05)


async def _forward(client: aiohttp.ClientSession, base_url: str, request: web.BaseRequest) -> web.StreamResponse:
    if not (call := _CALL.fullmatch(f"{request.method} {request.raw_path}")):
        return _refusal(404, "This address leads only to the episode's model.")
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            return _refusal(413, f"A request may have {_MAX_BODY_BYTES} bytes.")
    url, headers = f"{base_url}/{call[1] or call[2]}", {"Content-Type": "application/json"}
    try:
        answer = await client.request(request.method, url, data=bytes(body), headers=headers, allow_redirects=False)
    except aiohttp.ClientError:
        return _refusal(502, "The gateway does not answer.")
    async with answer:
        response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
    return response


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": "invalid_request_error"}}, status=status)
