"""A sandbox of a type that has no class of ours, and so cannot report its own loss."""

import os
import signal
from contextlib import suppress

import pytest

from skyrl_agent.integrations.harbor.sandboxes.local.environment import LocalSandbox
from skyrl_agent.sandboxes.protocol import ReportsLoss, SandboxLostError

pytestmark = pytest.mark.parametrize("harness", ["text"], indirect=True)


@pytest.fixture(autouse=True)
def like_a_stock_provider(monkeypatch):
    class Stock(LocalSandbox):
        wait_lost = hand_over = None

    def with_a_plain_error(method):
        async def call(*args, **kwargs):
            with suppress(SandboxLostError):
                return await method(*args, **kwargs)
            raise OSError("404 from the provider")

        return call

    for name in ("exec", "is_dir", "upload_file", "upload_dir", "download_file", "download_dir"):
        setattr(Stock, name, with_a_plain_error(getattr(LocalSandbox, name)))

    async def exec_or_power_off(self, command, *args, execute=Stock.exec, **kwargs):
        result = await execute(self, command, *args, **kwargs)
        if "# poweroff" in command:  # nothing inside can end a local sandbox
            os.kill(self.inner.pid, signal.SIGKILL)
        return result

    Stock.exec = exec_or_power_off
    monkeypatch.setattr(f"{LocalSandbox.__module__}.LocalSandbox", Stock)


async def test_an_episode_whose_sandbox_dies_is_played_again(play, harness, sandboxes_started):
    def reply(_, call):
        if len(sandboxes_started) == 1 and not sandboxes_started[0].loss():
            os.kill(sandboxes_started[0].inner.pid, signal.SIGKILL)
        return harness.run("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo 42 > /app/answer")

    episode, _ = await play(harness, reply, "generator.max_turns=1")
    assert not isinstance(sandboxes_started[0], ReportsLoss)
    assert (episode.reward, episode.attempts) == (1, 2), episode.verdict


async def test_an_episode_that_shuts_its_sandbox_down_scores_zero(play, harness):
    episode, _ = await play(harness, [harness.run("true # poweroff")], "generator.max_turns=1")
    assert (episode.reward, episode.attempts) == (0, 1), episode.verdict


async def test_an_episode_that_wrecks_its_shell_still_scores_zero(play, harness):
    episode, _ = await play(harness, [harness.run("rm /bin; mkdir /bin")], "generator.max_turns=1")
    assert (episode.reward, episode.attempts) == (0, 1), episode.verdict
