"""CPU and memory for each episode, and the event loop's lag, with many episodes in flight and with a tenth of them."""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.episodes import Ours, Script, command, cpu_seconds, terminus_reply
from benchmarks.measuring import in_turn, report, require
from skyrl_agent.episode import Episode
from skyrl_agent.runs.resume import Journal

_TICK = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--many", type=int, default=512)
    parser.add_argument("--few", type=int, default=51)
    parser.add_argument("--reply-seconds", type=float, default=20)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    script = Script([terminus_reply(command(turn), 1) for turn in range(max(2, options.turns))])
    figures: dict[str, dict[str, list[float]]] = {size: defaultdict(list) for size in ("many", "few")}

    def cpu_an_episode(size: str) -> float:
        found = _in_new_process(script, getattr(options, size), options)
        print(size, found, flush=True)
        for name, value in found.items():
            figures[size][name].append(value)
        return found["cpu_seconds"]

    cpu = in_turn({size: partial(cpu_an_episode, size) for size in figures}, options.rounds)
    many, few = ({name: statistics.median(each) for name, each in side.items()} for side in figures.values())
    growth = {name: many[name] / few[name] for name in ("cpu_seconds", "machine_cpu_seconds", "memory_mb")}
    report(cpu["many"], cpu["few"], "seconds of CPU an episode", growth=growth, many=many, few=few)
    require(not any(sum(side["failed"]) for side in figures.values()), "episodes failed")


def _in_new_process(script: Script, count: int, options: argparse.Namespace) -> dict[str, float]:
    """So that neither side inherits the other's heap. Its memory is read from here, which keeps that off its loop."""
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: there.send(asyncio.run(_play(script, count, options, there)))
    )
    process.start()
    there.close()
    assert process.pid
    while (found := here.recv()) is None:
        here.send(_memory_mb(process.pid))
    process.join()
    return dict(found)


async def _play(script: Script, count: int, options: argparse.Namespace, parent: Connection) -> dict[str, float]:
    all_began, began, peak = asyncio.Event(), 0, 0
    ended: list[Episode] = []

    async def memory() -> float:
        parent.send(None)
        return float(await asyncio.to_thread(parent.recv))

    async def memory_at_the_peak() -> float:
        await all_began.wait()
        return await memory()

    async def think(turn: int) -> None:
        nonlocal began, peak
        began += turn == 0
        peak = max(peak, began - len(ended))
        if began == count:
            all_began.set()
        await asyncio.sleep(options.reply_seconds)
        if turn == options.turns - 1:  # no wait, unless starting them all takes longer than an episode
            await asyncio.shield(measuring)

    def on_episode(episode: Episode) -> None:
        ended.append(episode)
        writing.create_task(journal.add(episode, len(ended)))
        if episode.reward != 1:
            print(f"an episode failed: {episode.verdict}", flush=True)
            all_began.set()

    with tempfile.TemporaryDirectory() as folder:
        ours, journal = Ours(Path(folder), script), Journal(Path(folder, "journal"))
        await ours.play_one(2)  # imports, and the sandbox's image
        script.wait, idle_memory = think, await memory()
        lags: list[float] = []
        measuring, ticking = asyncio.create_task(memory_at_the_peak()), asyncio.create_task(_tick(lags))
        cpu, machine, started = cpu_seconds(), _machine_cpu_seconds(), time.monotonic()
        async with asyncio.TaskGroup() as writing:
            await ours.play(options.turns, count, on_episode)
        ticking.cancel()
        return {
            "in_flight": peak,
            "failed": sum(episode.reward != 1 or episode.usage.calls != options.turns for episode in ended),
            "cpu_seconds": (sum(cpu_seconds()) - sum(cpu)) / count,
            "own_cpu_seconds": (cpu_seconds()[0] - cpu[0]) / count,
            "machine_cpu_seconds": (_machine_cpu_seconds() - machine) / count,
            "memory_mb": (await measuring - idle_memory) / count,
            "lag_p99_ms": 1000 * statistics.quantiles(lags, n=100)[98],
            "lag_max_ms": 1000 * max(lags),
            "seconds": time.monotonic() - started,
        }


async def _tick(lags: list[float]) -> None:
    """On a fixed schedule, so a long stall counts once for each tick that it holds up."""
    due = time.monotonic()
    while True:
        due += _TICK
        if due > time.monotonic():
            await asyncio.sleep(due - time.monotonic())
        lags.append(time.monotonic() - due)


def _memory_mb(root: int) -> float:
    """The anonymous and shared memory of a process and all below it. Files that are mapped would favour the many."""
    children, kilobytes = defaultdict(list), {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            status = dict(line.split(":", 1) for line in (path / "status").read_text().splitlines())
            children[int(status["PPid"])].append(int(path.name))
            kilobytes[int(path.name)] = sum(int(status.get(key, "0").split()[0]) for key in ("RssAnon", "RssShmem"))
    family = [root]
    for pid in family:
        family += children[pid]
    return sum(kilobytes[pid] for pid in family) / 1024


def _machine_cpu_seconds() -> float:
    """With the kernel's clean-up and the sandboxes' daemons, which no parent is charged for."""
    user, nice, system, _, _, interrupts, soft_interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + interrupts + soft_interrupts) / os.sysconf("SC_CLK_TCK")
