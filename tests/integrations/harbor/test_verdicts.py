"""A failure is never a reward, and nothing that the model types is a failure."""

import asyncio
import errno
import os
import signal

import pytest

from skyrl_agent.episode import Outcome
from skyrl_agent.sandboxes.local.container import LocalCommands
from tests.support.leaps import leaping
from tests.support.scripted import Cut

both = pytest.mark.parametrize("harness", ["json", "tool_calls"], indirect=True)
one = pytest.mark.parametrize("harness", ["text"], indirect=True)
TESTS_LIMIT = "[verifier]\ntimeout_sec = 60"
INSIDE_ONLY = '[ "$(</proc/1/comm)" = cat ] && '  # the sandbox's init, so that a mistake here cannot reach the host


@both
@pytest.mark.parametrize("solved", [pytest.param(0, marks=pytest.mark.long), 1])
@pytest.mark.parametrize(
    "typed", ["exit", "echo a\0b", INSIDE_ONLY + "kill -9 -1", "echo \ud800", "tmux kill-server"], ids=ascii
)
async def test_an_agent_that_wrecks_its_shell_is_graded_on_its_work(play, harness, typed, solved):
    script = [harness.run(f"echo {41 + solved} > answer", 1), harness.run(typed), harness.run("ls"), harness.finish()]
    episode, _ = await play(harness, script)
    assert (episode.outcome, episode.reward, episode.attempts) == (Outcome.COMPLETED, solved, 1)


@pytest.mark.parametrize("harness", ["xml"], indirect=True)
async def test_a_cut_reply_that_crashes_the_xml_parser_is_graded(play, harness):
    episode, _ = await play(
        harness, [harness.run("echo 42 > answer", 1), Cut(harness.run("ls") + " and"), harness.finish()]
    )
    assert (episode.reward, episode.attempts) == (1, 1)


@one
@pytest.mark.parametrize(
    "sabotage",
    [
        "rm -r /logs; touch /logs",
        "touch /tests",
        "mkdir /logs/verifier/reward.txt",
        "cd /; rm -r /app",
        """while :; do echo '{"a": 1, "b": 1}' > /logs/verifier/reward.json; done &> /dev/null &""",
    ],
)
async def test_breaking_the_tests_scores_zero(play, harness, sabotage):
    episode, _ = await play(harness, [harness.run(sabotage), harness.finish()], toml=TESTS_LIMIT)
    assert (episode.reward, episode.attempts) == (0, 1)


@one
async def test_hanging_the_tests_scores_zero(play, harness):
    async with leaping(60, once_running="cat /app/answer"):
        episode, _ = await play(harness, [harness.run("mkfifo answer"), harness.finish()], toml=TESTS_LIMIT)
    assert (episode.reward, episode.attempts) == (0, 1)


@one
async def test_tests_that_end_without_a_reward_score_zero(play, harness):
    episode, _ = await play(harness, [harness.finish()], test="#!/bin/bash\nexit 1\n")
    assert (episode.outcome, episode.reward, episode.attempts) == (Outcome.COMPLETED, 0, 1)


@one
@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("echo nan > /logs/verifier/reward.txt", "Non-finite"),
        ("""echo '{"speed": 1, "style": 0}' > /logs/verifier/reward.json""", "speed, style"),
    ],
)
async def test_tests_that_give_no_reward_on_an_untouched_sandbox_fail_the_episode(play, harness, test, cause, tmp_path):
    episode, _ = await play(harness, [harness.finish()], test=f"#!/bin/bash\n{test}\n")
    assert (episode.outcome, episode.reward, episode.attempts) == (Outcome.FAILED, None, 2)
    assert cause in episode.verdict.error
    assert "my task é" in episode.verdict.error
    assert len(list((tmp_path / "run/trials").iterdir())) == 2


@both
@pytest.mark.parametrize("kills", [1, 2])
async def test_a_sandbox_killed_from_outside_ends_the_calls_and_is_retried(play, harness, sandboxes_started, kills):
    async def script(_, call):
        if call == 1 and len(sandboxes_started) <= kills:
            os.kill(sandboxes_started[-1].inner.pid, signal.SIGKILL)
            await sandboxes_started[-1].wait_lost()
        if len(sandboxes_started) <= kills:  # malformed replies run no command, so the harness would never notice
            return "nonsense" if call else harness.run("ls")
        return harness.finish() if call else harness.run("echo 42 > answer", 1)

    episode, engine = await play(harness, script, "generator.max_turns=50")
    first_attempt = [request for request in engine.requests if request.episode_id == engine.requests[0].episode_id]
    assert len(first_attempt) == 2
    assert (episode.attempts, episode.reward) == (2, 1 if kills == 1 else None)
    assert kills == 1 or "the sandbox was lost" in episode.verdict.error


@both
async def test_a_machine_that_cannot_start_the_agents_command_is_not_a_zero(play, harness, monkeypatch):
    run = LocalCommands.run

    async def exhausted(self, argv, *rest):
        if "echo 42" in argv[-1]:
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return await run(self, argv, *rest)

    monkeypatch.setattr(LocalCommands, "run", exhausted)
    episode, _ = await play(harness, [harness.run("echo 42 > answer"), harness.finish()])
    assert (episode.outcome, episode.attempts) == (Outcome.FAILED, 2)
    assert "could not start a command" in episode.verdict.error


@both
async def test_an_engine_error_in_mid_episode_is_not_a_zero(play, harness):
    episode, engine = await play(harness, [harness.run("ls"), RuntimeError("device lost")])
    assert (episode.outcome, len(engine.requests)) == (Outcome.FAILED, 4)
    assert "device lost" in episode.verdict.error


@pytest.mark.parametrize("harness", ["text", "json"], indirect=True)
async def test_a_gateway_that_cannot_be_reached_in_mid_episode_is_not_a_zero(play, harness, monkeypatch):
    from skyrl_agent.integrations.harbor.agents.terminus import GatewayLLM

    monkeypatch.setattr(GatewayLLM._post.retry, "sleep", lambda _: asyncio.sleep(0))
    gateways = []

    def script(*_):
        gateways[0]._server.should_exit = True
        return harness.run("sleep 2", 2)

    episode, _ = await play(harness, script, "generator.retries.max_attempts=1", on_gateway=gateways.append)
    assert (episode.outcome, episode.tree.sampled_count > 0) == (Outcome.FAILED, True)
    assert "could not reach the gateway" in episode.verdict.error


@one
async def test_an_image_that_does_not_build_fails_before_any_call(play, harness):
    episode, engine = await play(harness, [harness.finish()], dockerfile="RUN echo no such package; exit 3")
    assert (episode.outcome, engine.requests) == (Outcome.FAILED, [])
    assert "no such package" in episode.verdict.error
