"""Every patch of verifiers, each with its reason. They are why its version is pinned.

tests/integrations/verifiers/test_patches.py holds a digest of each function that is replaced, and fails when one
changes or when any other module replaces one.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NoReturn

import verifiers.v1 as vf
from verifiers.v1.agent import Interaction
from verifiers.v1.clients import base
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.interception.tunnel import PrimeTunnel
from verifiers.v1.mcp import launch
from verifiers.v1.mcp.server import ServerBase
from verifiers.v1.runtimes import PrimeRuntime, provision_runtime
from verifiers.v1.runtimes.docker import DockerRuntime

from .episode import policy_client_of
from .outages import IsOutage, marking_outages, note_judge, score_with_a_control
from .settings import check_client
from .tool_servers import forked_tool_server, start_fork_server


def refuse_the_default_cloud() -> None:
    """Refuse the judges, sandboxes and tunnels of verifiers' default cloud. An environment's code can make these."""
    os.environ.pop("PRIME_API_KEY", None)  # every client that names no key would send it, to any address
    build = base.build_async_httpx

    def build_checked(config: vf.BaseClientConfig) -> Any:
        check_client(config)
        return build(config)

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError("this needs a sandbox or a tunnel of Prime Intellect's cloud, which is never called.")

    base.build_async_httpx = build_checked
    PrimeRuntime.start = PrimeTunnel.expose = refuse


def route_policy_calls() -> None:
    """Send the policy's calls and turns through its episode's `PolicyClient`.

    verifiers would keep a client for each episode's address for ever, and has no way to stop a turn from outside.
    """
    client_for, turn, next_turn = InterceptionServer._client, vf.HarnessSession.turn, Interaction._turn

    def client(server: InterceptionServer, config: vf.BaseClientConfig) -> vf.Client:
        if policy := policy_client_of(config):
            return policy
        check_client(config)
        return client_for(server, config)

    async def stoppable_turn(session: vf.HarnessSession, messages: Any = None) -> None:
        if policy := policy_client_of(session.ctx.client):
            policy.has_tool_servers |= bool(session.mcp_urls)
            await policy.take_turn(session.trace, lambda: turn(session, messages))
        else:
            await turn(session, messages)

    async def watched_turn(interaction: Interaction, *arguments: Any, **named: Any) -> Any:
        if interaction._over and (policy := policy_client_of(interaction.trace.agent.config.client)):
            policy.spoke_past_the_end = True
        return await next_turn(interaction, *arguments, **named)

    Interaction._turn = watched_turn
    InterceptionServer._client = client
    vf.HarnessSession.turn = stoppable_turn


def detect_outages(is_outage: IsOutage) -> None:
    """Tell a dead backend or judge from what the policy did to one, which verifiers treats alike.

    Call it before `fork_tool_servers`, so that the tool servers have the patch.
    """
    with_state, score, build = ServerBase._with_state, vf.Task.score, base.build_async_httpx

    async def controlled_score(task: vf.Task, trace: vf.Trace, runtime: Any = None) -> None:
        await score_with_a_control(lambda scored: score(task, scored, runtime), trace, is_outage)

    def build_noted(config: vf.BaseClientConfig) -> Any:
        note_judge(config)
        return build(config)

    ServerBase._with_state = lambda server, tool: marking_outages(with_state(server, tool), tool, is_outage)
    vf.Task.score = controlled_score
    base.build_async_httpx = build_noted


def fork_tool_servers(*inherited: socket.socket) -> None:
    """Fork each tool server that runs on this machine. verifiers starts a new Python, which takes seconds.

    Call it before there is any thread or event loop. The forks get none of the `inherited` sockets.
    """
    requests, stock = start_fork_server(*inherited), launch._serve

    @asynccontextmanager
    async def serve(
        server: vf.Toolset, harness: vf.Runtime | None = None, harness_is_local: bool = True, **state: Any
    ) -> AsyncIterator[Any]:
        host = harness if getattr(server.config, "colocated", False) else None
        async with AsyncExitStack() as stack:
            if (host or server.config.runtime).type != "subprocess":
                yield await stack.enter_async_context(stock(server, harness, harness_is_local, **state))
                return
            runtime = host or await stack.enter_async_context(provision_runtime(server.config.runtime))
            url = await stack.enter_async_context(forked_tool_server(requests, server, runtime, **state))
            yield launch._ServedServer(f"{harness.host_url(url) if harness else url}/mcp", runtime)

    launch._serve = serve


def report_leftovers(send: Callable[[dict[str, Any]], None]) -> None:
    """Tell the parent of the commands and containers that would outlive this process if it were killed.

    verifiers gives each command a session of its own, and cleans up only in an `atexit` hook.
    """
    create, start = asyncio.create_subprocess_exec, DockerRuntime.start
    watches: set[asyncio.Task[int]] = set()

    async def create_reported(*arguments: Any, **named: Any) -> asyncio.subprocess.Process:
        process = await create(*arguments, **named)
        if named.get("start_new_session"):
            send({"group_started": process.pid})
            watches.add(watch := asyncio.create_task(process.wait()))
            watch.add_done_callback(watches.discard)
            watch.add_done_callback(lambda _: None if watch.cancelled() else send({"group_ended": process.pid}))
        return process

    async def start_reported(runtime: DockerRuntime) -> None:
        send({"container_engine": runtime.engine})
        await start(runtime)

    asyncio.create_subprocess_exec = create_reported
    DockerRuntime.start = start_reported
