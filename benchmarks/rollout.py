"""Host CPU for a turn of Terminus-2 with its tokens recorded: ours with the gateway, against stock Harbor's."""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

from benchmarks.episodes import CONTEXT, SANDBOX, Ours, Script, command, counting_task, cpu_seconds, terminus_reply
from benchmarks.measuring import in_turn, report, require
from skyrl_agent.integrations.harbor.settings import SANDBOXES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    script = Script([terminus_reply(command(turn), 0.1) for turn in range(max(2, options.turns))])
    listener = socket.create_server(("127.0.0.1", 0))
    # In a process of its own, so that the baseline is not charged for it.
    server = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, script), daemon=True)
    server.start()
    with_children: dict[str, list[float]] = defaultdict(list)
    contexts: dict[str, int] = {}

    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        ours = Ours(Path(folder), script)

        async def play_ours(turns: int) -> int:
            return sum((await ours.play_one(turns)).tree.prompt_lengths())

        stock = partial(_play_stock, Path(folder), f"http://127.0.0.1:{listener.getsockname()[1]}/v1", script)
        sides: dict[str, Callable[[int], Coroutine[Any, Any, int]]] = {
            "ours": play_ours,
            "stock": partial(stock, True),
            "stock without details": partial(stock, False),
        }

        def milliseconds_a_turn(name: str) -> float:
            before = cpu_seconds()
            contexts[name] = runner.run(sides[name](options.turns)) // options.turns
            own, children = (
                1000 * (now - then) / options.turns for now, then in zip(cpu_seconds(), before, strict=True)
            )
            with_children[name].append(own + children)
            return float(own)

        for name in ("ours", "stock"):
            runner.run(sides[name](2))  # imports, and the sandbox's image
        found = in_turn({name: partial(milliseconds_a_turn, name) for name in sides}, options.rounds)
    server.kill()
    require(max(contexts.values()) < 1.05 * min(contexts.values()), f"their prompts differ in length: {contexts}")
    report(
        found["ours"],
        found["stock"],
        "ms of CPU a turn",
        baseline_without_details=found["stock without details"],
        with_sandbox_commands={name: statistics.median(figures) for name, figures in with_children.items()},
        mean_prompt_tokens=contexts,
    )


async def _play_stock(folder: Path, url: str, script: Script, collects: bool, turns: int) -> int:
    """Returns the tokens of all its prompts."""
    costs = ("input_cost_per_token", "output_cost_per_token", "cache_creation_input_token_cost")
    limits = {"max_input_tokens": CONTEXT, "max_output_tokens": 1024, "cache_read_input_token_cost": 0}
    arguments = {
        "api_base": url,
        "max_turns": turns,
        "suppress_max_turns_warning": True,
        "collect_rollout_details": collects,
        "record_terminal_session": False,
        "enable_summarize": False,  # its details are incomplete otherwise, and this spares it counting tokens
        "llm_kwargs": {"api_key": "unused"},
        "model_info": limits | dict.fromkeys(costs, 0),
    }
    config = {
        "task": {"path": counting_task(folder, turns)},
        "trials_dir": folder / "stock",
        "agent": {"name": "terminus-2", "model_name": "hosted_vllm/policy", "kwargs": arguments},
        "environment": {"import_path": SANDBOXES["local"], "kwargs": SANDBOX},
    }
    result = await (await Trial.create(TrialConfig.model_validate(config))).run()
    rewards = result.verifier_result and result.verifier_result.rewards
    require(rewards == {"reward": 1}, f"stock Harbor did not run its commands: {result.exception_info or rewards}")
    assert result.agent_result
    if collects:
        details = (result.agent_result.rollout_details or [])[0]
        is_whole = len(details["prompt_token_ids"]) == len(details["logprobs"]) == turns
        require(is_whole and details["completion_token_ids"] == script.ids[:turns], "stock Harbor lost tokens")
    return result.agent_result.n_input_tokens or 0


def _serve(listener: socket.socket, script: Script) -> None:
    """Answers as vLLM's chat route does, with `logprobs` and `return_token_ids`."""

    async def chat(request: web.Request) -> web.Response:
        body = await request.json()
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        prompt, ids = script.template.prompt(body["messages"], ()), script.ids[turn]
        message = {"role": "assistant", "content": script.texts[turn]}
        choice: dict[str, Any] = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt) + len(ids)}
        answer = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": "policy", "usage": usage}
        if body.get("logprobs"):
            texts = [script.template.decode([token]) for token in ids]
            each = [{"token": t, "logprob": -0.5, "bytes": list(t.encode()), "top_logprobs": []} for t in texts]
            choice["logprobs"] = {"content": each}
        if body.get("return_token_ids"):
            choice["token_ids"], answer["prompt_token_ids"] = ids, prompt
        return web.json_response(answer | {"choices": [choice]})

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, sock=listener, print=None, access_log=None)
