"""A real OpenEnv server that runs the model's code, on this machine."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import pytest_asyncio

from skyrl_agent.episode import Limit, Outcome
from skyrl_agent.errors import UserError
from skyrl_agent.integrations.openenv import servers
from skyrl_agent.integrations.openenv.addresses import OPENENV
from tests.support.command import REPOSITORY
from tests.support.openenv import APPS, descendants, environment_of, is_alive, observed, play, play_group, tagged, until

pytestmark = pytest.mark.asyncio(loop_scope="module")
RIGHT = tagged("print(6 * 7)")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def coding(tmp_path_factory):
    keys = {"memory_mb": 256, "variables": {"COLOUR": "green"}}
    environment = environment_of(APPS, tmp_path_factory.mktemp("run"), **keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOME_API_KEY", "not-for-the-model")
        async with environment.running(()):
            yield environment


async def output_of(environment, code):
    return observed(await play(environment, [tagged(code), RIGHT]))[0]


def processes_of(environment):
    """By depth: 2 is what forks a supervisor for each episode. Other tests' servers are our children too."""
    (server,) = environment._servers.values()
    return descendants(server._parent[0].pid)


def newest_server(environment):
    depths = processes_of(environment)
    return max(depths, key=depths.get)


async def test_right_wrong_and_malformed_replies_get_their_rewards(coding):
    scripts = [[RIGHT], [tagged("```python\nprint(42)\n```")], [tagged("print(41)")], [tagged("1 / 0")], ["print(42)"]]
    episodes = [await play(coding, script, turns=2) for script in scripts]
    assert [episode.reward for episode in episodes] == [1, 1, 0, -0.5, 0]
    assert observed(episodes[2]) == ["stdout: 41\n\nexit_code: 0"]
    assert "ZeroDivisionError" in observed(episodes[3])[0] and "no action" in observed(episodes[4])[0]


async def test_episodes_at_once_share_no_files_modules_or_processes(coding):
    mark = "import os, json; json.marks = getattr(json, 'marks', 0) + 1; open('/tmp/marks', 'a').write('x')"
    look = "print(json.marks, open('/tmp/marks').read(), [name for name in os.listdir('/proc') if name.isdigit()])"
    everyone = asyncio.Barrier(3)

    async def script(_, turn):
        await everyone.wait()
        return [tagged(mark), tagged(look), RIGHT][turn]

    episodes, _ = await play_group(coding, script, size=3)
    assert [observed(episode)[1].splitlines()[0] for episode in episodes] == ["stdout: 1 x ['1']"] * 3


async def test_code_reaches_none_of_this_machines_files_variables_or_ports(coding, tmp_path):
    (tmp_path / "private").write_text("mine")
    assert "FileNotFoundError" in await output_of(coding, f"open('{tmp_path}/private')")
    assert "FileNotFoundError" in await output_of(coding, f"open('{REPOSITORY}/README.md')")
    for folder in (APPS, OPENENV.folder):
        assert "Read-only" in await output_of(coding, f"open('{folder}/new', 'w')")
    variables = await output_of(coding, "import os; print(dict(os.environ))")
    assert "green" in variables and "not-for-the-model" not in variables
    status = await output_of(coding, "print(open('/proc/self/status').read())")
    assert all(f"Cap{kind}:\t{0:016}" in status for kind in ("Prm", "Eff", "Bnd", "Amb"))
    assert "PermissionError" in await output_of(coding, "import os; os.unshare(os.CLONE_NEWNS)")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        connect = f"import socket; socket.create_connection({ours.getsockname()})"
        assert "ConnectionRefusedError" in await output_of(coding, connect)


@pytest.mark.parametrize(
    "code",
    ["import os; os._exit(3)", "import ctypes; ctypes.string_at(0)", "data = [b'x' * 2**24 for _ in range(64)]"],
    ids=["exit", "crash", "memory"],
)
async def test_an_agent_that_breaks_its_server_is_graded(coding, code):
    episode = await play(coding, [tagged("1 / 0"), tagged(code)], turns=2)
    assert episode.reward in (-0.25, -0.5)  # with no control group, too much memory is a MemoryError
    assert episode.reward == -0.5 or "the agent broke its server" in episode.verdict.error


@pytest.mark.parametrize("levels", [0, 1, 3], ids=["server", "supervisor", "all"])
async def test_a_server_that_is_killed_from_outside_fails_its_episode_and_the_next_one_starts(coding, levels):
    def script(_, turn):
        if turn:
            pid = newest_server(coding)
            for _ in range(levels):
                pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            os.kill(pid, signal.SIGKILL)
        return tagged("import time; time.sleep(3600)" if turn else "pass")

    assert (await play(coding, script)).outcome is Outcome.FAILED
    assert (await play(coding, [RIGHT])).reward == 1


@pytest.mark.parametrize(("code", "is_killed"), [("pass", True), ("import os; os.closerange(3, 99)", False)])
async def test_a_server_that_has_not_reported_its_end_is_asked(coding, monkeypatch, code, is_killed):
    """A stopped supervisor stands for a machine that is too busy to report in time."""
    monkeypatch.setattr(servers, "_ENDING_SECONDS", 0)

    def script(_, turn):
        if is_killed:
            pid = newest_server(coding)
            supervisor = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            os.kill(supervisor, signal.SIGSTOP)
            os.kill(pid, signal.SIGKILL)
            asyncio.get_running_loop().call_later(1, os.kill, supervisor, signal.SIGCONT)
        return tagged(f"{code}; import time; time.sleep(3600)")

    episode = await play(coding, script)
    assert (episode.reward, "killed from outside" in episode.verdict.error) == (None if is_killed else 0, is_killed)


async def test_nothing_of_an_episode_outlives_it_or_its_cancellation(coding):
    await play(coding, [RIGHT])
    await until(lambda: max(processes_of(coding).values()) == 2)  # a supervisor closes its socket first
    before, is_running = processes_of(coding), asyncio.Event()
    detach = tagged("import subprocess; subprocess.Popen(['sleep', '3600'], start_new_session=True)")

    def script(_, turn):
        if turn:
            assert len(processes_of(coding)) == len(before) + 3
            is_running.set()
        return tagged("while True: pass") if turn else detach

    assert (await play(coding, [detach, RIGHT])).reward == 1
    await until(lambda: processes_of(coding) == before)
    playing = asyncio.create_task(play(coding, script))
    await is_running.wait()
    playing.cancel()
    await asyncio.wait([playing])
    await until(lambda: processes_of(coding) == before)


@pytest.mark.long
async def test_endless_code_truncates_its_episode_and_kill_9_leaves_no_process(tmp_path):
    program = f"""
import asyncio, pathlib, time
from tests.support.openenv import *
def script(_, turn):
    print("playing", flush=True)
    time.sleep(3600)
async def main():
    environment = environment_of(APPS, pathlib.Path({str(tmp_path)!r}), step_timeout_seconds=0.2)
    print((await play(environment, [tagged("while True: pass")])).verdict.limit, flush=True)
    await play(environment, script)
asyncio.run(main())
"""
    trainer = await asyncio.create_subprocess_exec(sys.executable, "-c", program, cwd=REPOSITORY, stdout=-1)
    try:
        assert [await trainer.stdout.readline() for _ in range(2)] == [f"{Limit.TIME}\n".encode(), b"playing\n"]
        started = descendants(trainer.pid)
    finally:
        trainer.kill()
    assert len(started) >= 5
    await until(lambda: not any(map(is_alive, started)))


async def test_an_app_that_cannot_be_loaded_is_reported_with_its_error(tmp_path):
    (tmp_path / "server").mkdir()
    (tmp_path / "server/app.py").write_text("import no_such_package")
    environment = environment_of(tmp_path, tmp_path / "run")
    with pytest.raises(UserError, match="No module named 'no_such_package'"):
        await environment.prepare(environment.load_tasks(["seeds:0-0"]))


async def test_an_environment_that_is_not_installed_is_reported_with_the_command(tmp_path):
    with pytest.raises(UserError, match=r"Run: python \S+/install_environment.py absent_env"):
        await environment_of("absent-env", tmp_path).prepare([])
