import asyncio
import itertools
import os
import signal

import pytest

from skyrl_agent.cli.sandboxes import RunState, state_of
from skyrl_agent.errors import ProviderBusyError
from skyrl_agent.integrations.harbor.check.running import TrialScore
from skyrl_agent.integrations.harbor.sandboxes.local.environment import LocalSandbox
from skyrl_agent.sandboxes.lease import current_lease
from tests.support.tasks import write_task

SOLVE = "echo 42 > /app/answer"
REWARD = "> /logs/verifier/reward.txt"


def solved(folder, solution=SOLVE, **task):
    return write_task(folder, more={"solution/solve.sh": f"#!/bin/bash\n{solution}\n"}, **task)


async def test_running_finds_what_reading_cannot(check, tmp_path):
    tasks = tmp_path / "tasks"
    solved(tasks / "sound")
    write_task(tasks / "unsolved")
    solved(tasks / "wrong", "echo no such file; exit 3")
    solved(tasks / "free", test=f"echo 1 {REWARD}")
    solved(tasks / "silent", test=f"[ -f /app/answer ] && echo 1 {REWARD}")
    solved(tasks / "blank", "true", test=f"([ -f /app/answer ] && echo 1) {REWARD}")
    solved(tasks / "junk", "echo x > /app/answer", test=f"(cat /app/answer || echo 0) {REWARD}")
    solved(tasks / "noisy", "echo 1 > /app/answer", test=f"cat /app/answer {REWARD} 2>&1")
    solved(tasks / "flagged", f"{SOLVE}; ln -s /tests/test.sh /app/peek")
    solved(tasks / "tampers", "printf '#!/bin/sh\\necho 42' > /usr/local/bin/cat; chmod +x /usr/local/bin/cat")
    solved(tasks / "unbuilt", dockerfile="RUN exit 7")
    expected = {
        "sound": (1, 0, None),
        "unsolved": (None, 0, None),
        "wrong": (0, 0, "It exited with 3. It printed: no such file"),
        "free": (1, 1, "doing nothing scores 1"),
        "silent": (1, 0, None),
        "blank": (0, 0, "The tests wrote no reward"),
        "junk": (0, 0, "It got no usable reward"),
        "noisy": (1, 0, None),
        "flagged": (1, 0, None),
        "tampers": (0, 0, "the solution is scored 0 by the tamper guard"),
        "unbuilt": (None, None, "the sandbox did not start"),
    }
    reports = await check()
    for name, (oracle, noop, said) in expected.items():
        report = reports[name]
        assert (report.oracle_reward, report.noop_reward) == (oracle, noop), report
        assert [said in problem for problem in report.problems] == [True] * bool(said), report
    assert "no solution" in reports["unsolved"].notes[0]
    assert "would score 0 under environment.grading.strict: linked /app/peek" in reports["flagged"].notes[0]


async def test_repeats_find_a_flaky_test(check, tmp_path, monkeypatch):
    solved(tmp_path / "tasks/a", "mv /app/luck /app/answer")
    luck, upload = itertools.cycle([42, 0]), LocalSandbox.upload_dir

    async def uploading(self, source_dir, target_dir):
        if target_dir == "/solution":
            await self.exec(f"echo {next(luck)} > /app/luck")
        await upload(self, source_dir, target_dir)

    monkeypatch.setattr(LocalSandbox, "upload_dir", uploading)
    report = (await check(repeat=2))["a"]
    assert report.oracle_reward == 0
    assert "flaky: the solution scores 0, 1" in report.problems[0]


async def test_a_sandbox_that_dies_is_tried_again_and_is_no_reward(check, tmp_path, monkeypatch):
    solved(tmp_path / "tasks/a")
    killed = []

    async def dying(self, source_dir, target_dir, upload=LocalSandbox.upload_dir):
        if target_dir == "/solution":
            killed.append(self)
            os.kill(self.inner.pid, signal.SIGKILL)
            await self.wait_lost()
        await upload(self, source_dir, target_dir)

    monkeypatch.setattr(LocalSandbox, "upload_dir", dying)
    report = (await check())["a"]
    assert (report.oracle_reward, report.noop_reward, len(killed)) == (None, 0, 2)
    assert "the sandbox was lost" in report.problems[0]


@pytest.mark.long
async def test_a_solution_that_runs_out_of_time_is_a_problem(check, tmp_path):
    solved(tmp_path / "tasks/a", f"{SOLVE}; sleep 600", toml="[agent]\ntimeout_sec = 1")
    assert "runs out of time" in (await check())["a"].problems[0]


async def test_the_recipes_limit_holds_and_the_sandboxes_have_a_live_owner(check, tmp_path, monkeypatch):
    for name in "abc":
        write_task(tmp_path / "tasks" / name)
    running, counts, states = set(), [], set()

    async def starting(self, force_build, start=LocalSandbox.start):
        await start(self, force_build)
        running.add(self)
        counts.append(len(running))
        states.add(state_of(current_lease().owner))
        await asyncio.sleep(0)

    async def stopping(self, delete, stop=LocalSandbox.stop):
        await stop(self, delete)
        running.discard(self)

    monkeypatch.setattr(LocalSandbox, "start", starting)
    monkeypatch.setattr(LocalSandbox, "stop", stopping)
    await check("generator.rate_limit.max_concurrency=1")
    assert (counts, running, states) == ([1, 1, 1], set(), {RunState.LIVE})


@pytest.mark.parametrize(("max_attempts", "reward"), [(2, None), (3, 0.0)])
async def test_a_lost_sandbox_uses_up_an_attempt_and_a_busy_provider_none(
    check, tmp_path, monkeypatch, max_attempts, reward
):
    write_task(tmp_path / "tasks" / "a")
    lost = TrialScore(None, "the sandbox was lost", is_retryable=True)
    outcomes = iter([lost, ProviderBusyError("full"), lost, TrialScore(0.0)])

    async def run_trial(*_, **__):
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr("skyrl_agent.integrations.harbor.check.running.run_trial", run_trial)
    reports = await check(f"generator.retries.max_attempts={max_attempts}", "generator.retries.backoff_seconds=0")
    assert reports["a"].noop_reward == reward
    assert len(list(outcomes)) == 3 - max_attempts
