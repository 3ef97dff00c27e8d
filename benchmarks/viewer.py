"""Seconds from starting `skyrl-agent view` until Chromium shows a run's episodes. The baseline is a run of one step."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import report, require
from skyrl_agent.episode import Episode, Group, Task, Verdict
from skyrl_agent.runs.episodes import episodes_path, write_episodes
from skyrl_agent.runs.metrics import training_metrics
from tests.support.browser import chromium
from tests.support.episodes import linear_tree

_TASKS, _GROUP, _TURNS, _DISTINCT = 10_000, 8, 8, 512
# Playwright's own waits look only twice a second.
_UNTIL_DRAWN = """async (selector) => {
    do await new Promise(requestAnimationFrame); while (!document.querySelector(`${selector}, #error p`));
    if (!document.querySelector(selector)) throw new Error(document.querySelector("#error").textContent);
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--batches", type=int, nargs="+", default=[48, 4000], help="Episodes in a file.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keeps the runs, for the next time.")
    parser.add_argument("--no-search", action="store_true", help="Leaves out the text search, the slowest part.")
    options = parser.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        for episodes, batch in [(48, 48), *((options.episodes, batch) for batch in options.batches)]:
            run = (options.folder or Path(scratch)) / f"{episodes}-by-{batch}"
            if not (run / "metrics.jsonl").exists():
                _write_run(run, episodes, batch)
            found = defaultdict(list)
            for number in range(options.rounds):
                for name, seconds in _visit(browser, run, episodes, searches=not (number or options.no_search)).items():
                    found[name].append(seconds)
            size = sum(path.stat().st_size for path in run.glob("episodes/*"))
            figures[run.name] = {name: round(median(own), 2) for name, own in found.items()} | {"GB": size / 1e9}
            print(run.name, figures[run.name], flush=True)
    baseline, *large = (own["episodes"] for own in figures.values())
    report(max(large), baseline, "seconds", by_run=figures)


def _visit(browser, run: Path, episodes: int, *, searches: bool) -> dict[str, float]:
    """`listening`, `curves` and `episodes` count from the command's start, and the views after them from a click."""
    figures = {}
    with browser.new_page() as page:
        started = time.monotonic()
        command = [sys.executable, "-m", "skyrl_agent", "view", str(run), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:

            def show(name: str, route: str, selector: str) -> None:
                page.goto(f"{url}#/{route}")
                page.evaluate(_UNTIL_DRAWN, f"main[aria-busy=false] {selector}")
                figures[name] = time.monotonic() - started

            try:
                url = re.search(r"http://\S+", server.stdout.readline())[0]
                figures["listening"] = time.monotonic() - started
                show("curves", "curves", "figure")
                show("episodes", "episodes?order=newest", ".list")
                ticks = Path(f"/proc/{server.pid}/stat").read_text().split()[13:15]
                figures["server_cpu"] = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
                require(page.inner_text(".pager strong") == f"{episodes:,} episodes", "some episodes are missing")
                last = page.get_attribute(".list a", "href").removeprefix("#/")
                for click in [
                    ("conversation", last, ".command"),
                    ("tokens", f"{last}&tab=tokens", ".tokens"),
                    ("map", "tasks?order=lowest", ".map"),
                    ("filter", "episodes?task=7&reward_max=0", ".pager"),
                    ("failures", "failures", ".list"),
                    *([("search", "episodes?text=no+such+words", ".pager")] if searches else []),
                ]:
                    started = time.monotonic()
                    show(*click)
            finally:
                server.terminate()
    return figures


def _write_run(run: Path, episodes: int, batch: int) -> None:
    """The large columns repeat after some hundreds of rows, which is too far apart to be compressed away."""
    groups, draws = [_group(random.Random(seed)) for seed in range(_DISTINCT // _GROUP)], np.random.default_rng(0)
    write_episodes(episodes_path(run, 1, "train"), groups, 1, "train")
    pool, lines = pq.read_table(episodes_path(run, 1, "train")), []
    for step, start in enumerate(range(0, episodes, batch), 1):
        rows = np.arange(start, min(episodes, start + batch))
        tasks = [f"task-{number}" for number in rows // _GROUP % _TASKS]
        own = {"episode_id": [uuid.uuid4().hex for _ in rows], "task": tasks, "task_id": tasks, "step": rows * 0 + step}
        table = pool.take(rows % _DISTINCT)
        for name, values in own.items():
            field = table.schema.field(name)
            table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
        pq.write_table(table, episodes_path(run, step, "train"), compression="zstd")
        keys = [*training_metrics(groups[:1], 0), *(f"policy/{name}" for name in ("entropy", "logprob_gap", "loss"))]
        keys += [f"time/{name}" for name in ("generate", "train", "sync", "step")]
        lines.append(json.dumps({"step": step} | dict(zip(keys, draws.random(len(keys)), strict=True))) + "\n")
    (run / "metrics.jsonl").write_text("".join(lines))


def _group(draws: random.Random) -> Group:
    """Episodes of 8 turns, 4,000 tokens and 22 KB of text."""
    words = Path(argparse.__file__).read_text().split()

    def text(length: int) -> str:
        return " ".join(draws.choices(words, k=length // 8))

    def episode() -> Episode:
        messages = []
        for _ in range(_TURNS):
            reply = {"analysis": text(400), "plan": text(200), "commands": [{"keystrokes": text(100)}]}
            messages += [{"role": "user", "content": text(1300)}, {"role": "assistant", "content": json.dumps(reply)}]
        tree = linear_tree(*(draws.choices(range(50_000), k=length) for length in [325, 175] * _TURNS))
        verdict = Verdict(float(draws.random() < 0.5), verifier_output=text(2000), files={"trial.log": text(4000)})
        if draws.random() < 0.03:
            verdict = Verdict.failed(f"the sandbox {uuid.uuid4().hex} did not start")
        return Episode("", task, verdict, tree, messages, seconds=draws.uniform(10, 600))

    task = Task("", "", text(500))
    return Group(task, [episode() for _ in range(_GROUP)])
