"""A forecast of `codecontest` on 8 H100s, against SkyRL's policies in the same simulator. No GPU is used.

The scheduler, the generator, the limiter and admission are the real ones. Engines, sandboxes and the trainer are
simulated, and are equally quick for both sides. Each input is marked with its source, or as assumed.
"""

import argparse
import asyncio
import itertools
import math
import random
import resource
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.measuring import report
from benchmarks.simulated_vllm import Rates, Script, SimulatedEngine, SimulatedServer, Turn
from skyrl_agent.episode import Group, Task, Verdict
from skyrl_agent.gateway.endpoint import Endpoint, EngineActivity
from skyrl_agent.gateway.session import BaseSession, SessionRules
from skyrl_agent.rollout.config import GeneratorConfig
from skyrl_agent.rollout.generator import Generator
from skyrl_agent.rollout.progress import Progress
from skyrl_agent.rollout.sampler import Schedule, TaskSampler
from skyrl_agent.rollout.scheduler import Scheduler
from tests.support.virtual_time import SkippingLoop

# From the recipe, which SkyRL's run_codecontest.sh matches.
CONTEXT, MAX_TURNS, TASKS, SAMPLES, STARTS_A_SECOND, AGENT_SECONDS, GPUS_AN_ENGINE = 32_768, 32, 32, 8, 5, 1200, 2
# From Qwen3-8B's config, in bfloat16. The weights are those that a pass multiplies by.
WEIGHTS, ATTENTION_FLOPS, KV_BYTES = 7.57e9, 4 * 36 * 4096, 36 * 2 * 8 * 128 * 2
# Computed: 80% of two H100s, less the weights and an assumed 5 GB.
CACHE_TOKENS = 22 * CONTEXT
# vLLM's default on an H100, and SkyRL's.
BATCH_TOKENS = 8192
# Measured on an H200, whose arithmetic is an H100's, by benchmarks.rank_memory: two contexts in 16.0 s.
UPDATE_SECONDS_A_CONTEXT = 8.0
# Assumed: 75% of an H100's 3.35 TB/s, and 1 ms a pass for launches and all-reduces.
BYTES_A_SECOND, PASS_SECONDS = 0.75 * 3.35e12, 0.001
# Assumed.
SYNC_SECONDS, SANDBOX_SECONDS, VERIFIER_SECONDS, TOOL_SECONDS, PROMPT = 9, 10, 15, 2, 1500
WORKLOADS = {"reasoning": (6, 1500, 300), "tools": (20, 150, 900)}
"""Assumed, as no model that can program has been run: the median turns, reply and observation. All are log-normal."""

_WARM_UP_STEPS = 3


def forward_flops(length: int) -> float:
    return 2 * WEIGHTS * length + ATTENTION_FLOPS * length**2 / 2


# Assumed: prefill is as quick as the measured update, which is worth four forward passes with its recomputation.
_FLOPS = GPUS_AN_ENGINE * 4 * forward_flops(CONTEXT) / UPDATE_SECONDS_A_CONTEXT
_BANDWIDTH = GPUS_AN_ENGINE * BYTES_A_SECOND
RATES = Rates(
    PASS_SECONDS + 2 * WEIGHTS / _BANDWIDTH, 2 * WEIGHTS / _FLOPS, ATTENTION_FLOPS / _FLOPS, KV_BYTES / _BANDWIDTH
)


def script(workload: str, task: int, seed: str) -> Script:
    """Draw an episode. A task's difficulty scales the replies of all its episodes."""
    draw, (turns, reply, observation) = random.Random(seed), WORKLOADS[workload]
    reply_median, room = reply * random.Random(task).lognormvariate(0, 0.5), CONTEXT - PROMPT
    played: list[Turn] = []
    for _ in range(min(MAX_TURNS, math.ceil(turns * draw.lognormvariate(0, 0.6)))):
        sizes = [math.ceil(median * draw.lognormvariate(0, 0.9)) for median in (reply_median, observation)]
        played.append(Turn(min(room, sizes[0]), sizes[1], TOOL_SECONDS * draw.lognormvariate(0, 1)))
        if (room := room - sum(sizes)) <= 0:
            break
    return Script(task, PROMPT, played)


@dataclass(frozen=True)
class Policy:
    is_ours: bool
    engines: int
    trainer_gpus: int
    max_concurrency: int
    staleness: int | None = None
    tasks_a_step: int = TASKS


POLICIES = {
    "ours_sync": Policy(True, 4, 8, 512),  # codecontest
    "skyrl_sync": Policy(False, 4, 8, 512),  # run_codecontest.sh, at SkyRL's commit a9564572e
    "ours_async": Policy(True, 2, 4, 512, staleness=2),  # codecontest-async
    "skyrl_async": Policy(False, 2, 4, 128, staleness=4, tasks_a_step=16),  # run_codecontest_fully_async.sh
}


class _Session(BaseSession):
    async def reply(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("scripts go straight to the engine")


class Cluster:
    """Stands for the gateway, the environment and the trainer."""

    def __init__(self, policy: Policy, workload: str) -> None:
        self.policy, self.workload = policy, workload
        # SkyRL's asynchronous script gives its engines 90% of the memory, which is three more contexts.
        cache = CACHE_TOKENS + (3 * CONTEXT if policy.staleness and not policy.is_ours else 0)
        servers = [SimulatedServer(RATES, cache, BATCH_TOKENS) for _ in range(policy.engines)]
        self.engine = SimulatedEngine(servers, CONTEXT, schedules=policy.is_ours)
        self.admission, self.activity = self.engine.admission, EngineActivity()
        self.totals = dict.fromkeys(("episodes", "update", "over_limit_by_wall_clock"), 0.0)
        self._sessions: dict[str, tuple[BaseSession, str]] = {}
        self._lengths: dict[str, int] = {}
        limits = {"trajectories_per_second": STARTS_A_SECOND, "max_concurrency": policy.max_concurrency}
        config = {"n_samples_per_prompt": SAMPLES, "rate_limit": limits, "start_sandboxes_ahead": policy.is_ours}
        stand_in: Any = self
        self.generator = Generator(stand_in, stand_in, GeneratorConfig.model_validate(config), max_seq_len=CONTEXT)

    @contextmanager
    def open(self, rules: SessionRules, *, episode_id: str, seed: str) -> Iterator[tuple[BaseSession, Endpoint]]:
        self._sessions[episode_id] = (session := _Session(rules)), seed
        yield session, Endpoint(episode_id, "", CONTEXT, CONTEXT, MAX_TURNS)

    async def play(self, task: Task, endpoint: Endpoint) -> Verdict:
        session, seed = self._sessions.pop(episode_id := endpoint.base_url)
        episode = script(self.workload, int(task.id), f"{task.id}/{seed.rpartition('/')[2]}")  # alike for all policies
        await asyncio.sleep(SANDBOX_SECONDS)
        if session.may_sample:
            await session.may_sample.wait()
        started = _now()
        await self.engine.play(episode_id, episode)
        self.totals["over_limit_by_wall_clock"] += _now() - started > AGENT_SECONDS  # it plays on regardless
        await asyncio.sleep(VERIFIER_SECONDS)
        session.messages, self._lengths[episode_id] = [{"role": "assistant"}], episode.length
        return Verdict.graded(1)

    async def train(self, groups: list[Group]) -> None:
        """Update and sync. SkyRL's asynchronous engines keep the cache of the old weights, and ours never do."""
        flops = [forward_flops(self._lengths.pop(episode.id)) for group in groups for episode in group.episodes]
        seconds = UPDATE_SECONDS_A_CONTEXT * sum(flops) / forward_flops(CONTEXT) / self.policy.trainer_gpus
        await asyncio.sleep(seconds)
        clears = self.policy.is_ours or not self.policy.staleness
        await asyncio.gather(*(server.pause(SYNC_SECONDS, clears_cache=clears) for server in self.engine.servers))
        self.totals["episodes"] += len(flops)
        self.totals["update"] += seconds

    def snapshot(self) -> dict[str, float]:
        servers = self.engine.servers
        busy = {kind: sum(each.seconds[kind] for each in servers) / len(servers) for kind in ("prefill", "decode")}
        return {"step": _now(), **busy, **self.totals}


type Loop = Callable[[Cluster, Schedule, Callable[[], None]], Coroutine[Any, Any, None]]


async def scheduled_loop(cluster: Cluster, schedule: Schedule, on_step: Callable[[], None]) -> None:
    """Take the steps of `TrainingLoop`. With no admission and no sandboxes ahead, this is SkyRL's synchronous loop."""
    no_journal: Any = lambda _: asyncio.sleep(0)  # noqa: E731
    parts = (TaskSampler(schedule), cluster.generator, Progress())
    async with Scheduler(
        *parts, open_journal=no_journal, seed=0, max_staleness=cluster.policy.staleness
    ).running() as s:
        s.start_rollouts(version=0)
        for step in itertools.count(1):
            groups = await s.take_batch(step)
            s.start_sandboxes(next_version=step)
            await cluster.train(groups)
            s.start_rollouts(version=step)
            on_step()


async def skyrl_async_loop(cluster: Cluster, schedule: Schedule, on_step: Callable[[], None]) -> None:
    """Train on whichever groups end first. Two batches of groups play at once, no further ahead than the staleness."""
    size, ended = cluster.policy.tasks_a_step, asyncio.Queue[Group]()
    tasks, ahead = iter(schedule.tasks_after(0)), asyncio.Semaphore(size * (1 + (cluster.policy.staleness or 0)))

    async def worker() -> None:
        while await ahead.acquire():
            ended.put_nowait(*await cluster.generator.play([next(tasks)], "train", ""))

    async with asyncio.TaskGroup() as workers:
        for _ in range(2 * size):
            workers.create_task(worker())
        while True:
            await cluster.train([await ended.get() for _ in range(size)])
            for _ in range(size):
                ahead.release()
            on_step()


async def simulate(policy: Policy, workload: str, steps: int) -> dict[str, float]:
    """Return the seconds for each 256 episodes and where they go, from the middle of a longer run."""
    cluster, snapshots, measured = Cluster(policy, workload), [], asyncio.Event()
    first, last = (count * TASKS * SAMPLES for count in (_WARM_UP_STEPS, _WARM_UP_STEPS + steps))

    def on_step() -> None:
        if cluster.totals["episodes"] in (first, last):
            snapshots.append(cluster.snapshot())
        if len(snapshots) == 2:
            measured.set()

    schedule = Schedule([Task(str(number), "", "") for number in range(TASKS * (steps + 20))], TASKS, 1, 0)
    loop: Loop = skyrl_async_loop if policy.staleness and not policy.is_ours else scheduled_loop
    running = asyncio.create_task(loop(cluster, schedule, on_step))
    running.add_done_callback(lambda _: measured.set())
    await measured.wait()
    if running.done():
        running.result()
    return {name: round((snapshots[1][name] - before) / steps, 1) for name, before in snapshots[0].items()}


def _now() -> float:
    return asyncio.get_running_loop().time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="reasoning", help="the assumed lengths of episodes")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    run = partial(asyncio.run, loop_factory=SkippingLoop)
    rates = {}
    for name, policy in POLICIES.items():
        found = run(simulate(policy, options.workload, options.steps))
        rates[name] = 3600 * found["episodes"] / found["step"]
        print(f"{name}, a step: {found}", flush=True)
    report(
        rates["ours_sync"],
        rates["skyrl_sync"],
        "simulated episodes an hour",
        more_is_better=True,
        ours_async=rates["ours_async"],
        baseline_async=rates["skyrl_async"],
        ratio_async=rates["ours_async"] / rates["skyrl_async"],
        simulated_cache_gb=round(CACHE_TOKENS * KV_BYTES / 1e9),
        simulator_peak_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    )
