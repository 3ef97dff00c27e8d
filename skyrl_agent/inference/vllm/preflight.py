"""Checks that servers which someone else started can serve this run."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from skyrl_agent.errors import UserError
from skyrl_agent.inference.config import EngineConfig
from skyrl_agent.inference.vllm.hosts import SERVE
from skyrl_agent.inference.vllm.requirements import installation_problems
from skyrl_agent.inference.vllm.serve import KEY_VARIABLE, MID_SYNC, UNCHECKED
from skyrl_agent.inference.vllm.server import (
    ROUTE,
    ServerCallError,
    VllmServer,
    authorization,
    create_session,
    reports_sampled_logprobs,
)
from skyrl_agent.system.installation import expanded

_KEY = "generator.inference_engine.remote_urls"
_START = f"Start it with `VLLM_SERVER_DEV_MODE=1 python {SERVE} --model MODEL`."
_SECONDS = 15
_AS_STARTED = "default"  # vLLM's name for the weights that it loaded itself
PAUSE = "/pause?mode=abort&clear_cache=true"

# It waits for the end of its input, which comes however we end. The second pause outlasts a resume still on its way.
_PAUSE_WHEN_WE_END = """
import json, sys, time, urllib.request as http
url, headers = json.loads(sys.stdin.readline())
print(flush=True)
sys.stdin.read()
for _ in range(2):
    http.build_opener(http.ProxyHandler({})).open(http.Request(url, b"", headers), timeout=60)
    time.sleep(1)
"""


def problems(config: EngineConfig, *, trains: bool = True) -> list[str]:
    """List what would keep the servers from working. It may be called with or without a running event loop."""
    if config.backend != "vllm":
        return []
    if config.remote_urls:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, remote_problems(config, trains=trains)).result()
    return installation_problems(config)


async def remote_problems(config: EngineConfig, *, trains: bool) -> list[str]:
    key = os.environ.get(KEY_VARIABLE)
    async with create_session() as session:
        found = await asyncio.gather(*(access_problem(session, url, key, trains=trains) for url in config.remote_urls))
    return [problem for problem in found if problem]


async def access_problem(session: aiohttp.ClientSession, url: str, key: str | None, *, trains: bool) -> str | None:
    """Why the run cannot, or must not, use the server. It changes nothing there."""

    async def status(route: str, key: str | None) -> int:
        timeout = aiohttp.ClientTimeout(total=_SECONDS)
        async with session.get(url + route, headers=authorization(key), timeout=timeout) as response:
            return response.status

    try:
        models = await status("/v1/models", key)
        if models in (401, 403):
            wanted = f"refuses the key in {KEY_VARIABLE}" if key else "asks for a key"
            return f"{_KEY}: {url} {wanted}. Export {KEY_VARIABLE} with the key that the server was started with."
        if models != 200:
            return f"{_KEY}: {url} is not a vLLM server: /v1/models answered {models}. Check the address."
        if trains and await status("/weight_info", key) != 200:
            return f"{_KEY}: {url} has no routes for weight sync. {_START}"
        if trains and not is_loopback(url) and await status("/weight_info", None) == 200:
            return f"{_KEY}: anyone who reaches {url} can control it, since it asks for no key there. {_START}"
        if not trains:
            state = await _get(session, key, url + "/weight_info") | await _get(session, key, url + "/is_paused")
            if str(state.get("weight_version")).endswith(UNCHECKED) or state.get("is_paused"):
                return f"{_KEY}: {url} {MID_SYNC}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = str(error) or f"no answer in {_SECONDS} s"
        return f"{_KEY}: cannot reach {url}: {cause}. Start the server, or correct the address."
    return None


async def check_settings(server: VllmServer, max_seq_len: int, *, trains: bool) -> None:
    """Raise UserError if a remote server's context, routes or log-probabilities do not suit the run."""
    limit = (await server.get("/v1/models"))["data"][0].get("max_model_len")
    if limit and limit < max_seq_len:
        raise UserError(
            f"{_KEY}: {server.url} takes {limit} tokens, and trainer.algorithm.max_seq_len is {max_seq_len}. "
            "Lower that, or start the server with a larger --max-model-len."
        )
    is_unchecked = trains and str((await server.get("/weight_info"))["weight_version"]).endswith(UNCHECKED)
    if trains and not is_unchecked:
        await server.post("/resume")  # a run that was killed as a sync began or ended leaves it paused
    try:
        async with briefly_resumed(server) if is_unchecked else nullcontext():
            is_processed = await reports_sampled_logprobs(server)
    except ServerCallError as error:
        if error.status not in (403, 404):
            raise
        raise UserError(f"{_KEY}: {server.url} does not take token ids. Start it with --enable-scale-out.") from None
    if trains and not is_processed:
        raise UserError(
            f"{_KEY}: {server.url} reports log-probabilities from before the temperature is applied. "
            "Start it with --logprobs-mode=processed_logprobs."
        )


async def check_lists_tokens(server: VllmServer, vocab_size: int) -> None:
    """Raise UserError unless a remote server can list every token that top-k and top-p may keep."""
    is_unchecked = str((await server.get("/weight_info"))["weight_version"]).endswith(UNCHECKED)
    parameters = {"max_tokens": 1, "logprobs": vocab_size, "detokenize": False}
    try:
        async with briefly_resumed(server) if is_unchecked else nullcontext():
            await server.post(ROUTE, {"token_ids": [0], "sampling_params": parameters})
    except ServerCallError as error:
        if error.status != 400:
            raise
        raise UserError(
            f"{_KEY}: {server.url} lists too few log-probabilities for training with top_k or top_p. "
            "Start it with --max-logprobs=-1."
        ) from None


@asynccontextmanager
async def briefly_resumed(server: VllmServer) -> AsyncIterator[None]:
    """Let a paused server sample from unchecked weights, and pause it again however this process ends.

    `serve.py` turns other clients away meanwhile, but a plain `vllm serve` has only its pause.
    """
    watchdog = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", "-c", _PAUSE_WHEN_WE_END),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    assert watchdog.stdin and watchdog.stdout
    try:
        watchdog.stdin.write(json.dumps([server.url + PAUSE, authorization(server.key)]).encode() + b"\n")
        await watchdog.stdout.readline()
        try:
            await server.post("/resume")
            yield
        finally:
            await server.post(PAUSE)
        watchdog.kill()
    finally:
        watchdog.stdin.close()
        await watchdog.wait()


async def check_served_model(urls: Sequence[str], model: str) -> None:
    """Raise UserError unless each server holds `model`. An evaluation sends no weights, so it scores what is there."""
    async with create_session() as session:
        get = partial(_get, session, os.environ.get(KEY_VARIABLE))
        for url in urls:
            try:
                cards = (await get(url + "/v1/models")).get("data", ())
                label = (await get(url + "/weight_info")).get("weight_version", _AS_STARTED)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise UserError(f"{_KEY}: cannot reach {url}: {error}. Start the server again.") from None
            names = [str(card[key]) for card in cards for key in ("root", "id") if card.get(key)]
            if label != _AS_STARTED or expanded(model).resolve() not in (expanded(name).resolve() for name in names):
                held = "weights that a training run sent" if label != _AS_STARTED else ", ".join(dict.fromkeys(names))
                raise UserError(
                    f"{_KEY}: {url} holds {held}, and the model to score is {model}. Start the server on that model "
                    f"(with --served-model-name if its path differs there), or score what it holds with "
                    f"--endpoint {url}/v1."
                )


async def _get(session: aiohttp.ClientSession, key: str | None, url: str) -> dict[str, Any]:
    """Get a route's JSON, which is empty if the server has no such route."""
    async with session.get(url, headers=authorization(key), timeout=aiohttp.ClientTimeout(_SECONDS)) as response:
        return dict(await response.json(content_type=None)) if response.status == 200 else {}


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
