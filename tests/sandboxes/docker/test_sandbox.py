"""What the Docker sandbox does beyond the contract of all sandboxes."""

import asyncio
import subprocess
import sys
import uuid
from ipaddress import ip_network

import pytest
from harbor.models.task.config import NetworkMode, NetworkPolicy

from skyrl_agent.errors import UserError
from skyrl_agent.sandboxes.commands import MAKE_TESTS_RUNNABLE, OUTPUT_LIMIT, REMOVE_REWARDS
from skyrl_agent.sandboxes.docker import containers, files
from skyrl_agent.sandboxes.docker import sandbox as sandbox_module
from skyrl_agent.sandboxes.lease import RUN_LABEL, Lease
from skyrl_agent.sandboxes.options import DockerOptions
from skyrl_agent.sandboxes.protocol import SandboxLostError
from tests.support.docker import private_engine
from tests.support.sandbox_factory import DOCKERFILE, factory_for, output

BUILD = """
import asyncio, pathlib, sys
from skyrl_agent.sandboxes.docker.images import DockerOptions, built
print(asyncio.run(built(pathlib.Path(sys.argv[1]), DockerOptions()))["Id"])
"""


async def test_it_is_labelled_and_limited_and_mounts_nothing_of_the_hosts(sandboxes, docker_engine):
    dockerfile = (
        DOCKERFILE + 'VOLUME /data\nUSER nobody\nENTRYPOINT ["sh", "-c", "touch /tmp/entered; exec $0 \\"$@\\""]'
    )
    sandbox = await sandboxes.start(dockerfile, task={"cpus": 1, "memory_mb": 128})
    container = docker_engine.api.inspect_container(sandbox.container_id)
    limits = [container["HostConfig"][key] for key in ("NanoCpus", "Memory", "PidsLimit")]
    assert limits == [10**9, 128 << 20, DockerOptions().pids_limit]
    mounts = {mount["Destination"]: mount["Type"] for mount in container["Mounts"]}
    assert mounts == {"/data": "volume"}
    assert len(docker_engine.leftovers(f"{RUN_LABEL}={sandboxes.owner.run}")) == 1 + 1 + len(mounts)
    waits = "until [ -e /tmp/entered ]; do sleep 0.05; done; touch /logs/agent/mine; whoami"
    assert await output(sandbox, waits, timeout_sec=60) == "nobody\n"
    assert await output(sandbox, "whoami", user="root") == "root\n"


async def test_a_task_with_no_network_gets_none(sandboxes):
    sandbox = await sandboxes.start(network_policy=NetworkPolicy(network_mode=NetworkMode.NO_NETWORK))
    assert "eth0" not in await output(sandbox, "ls /sys/class/net")


async def test_a_bad_option_is_refused_by_name(sandboxes):
    with pytest.raises(UserError, match=r"kwargs\.address_pool"):
        sandboxes.new(address_pool="10.0.0.0/30")


@pytest.mark.parametrize("count", [40, pytest.param(512, marks=pytest.mark.long)])
def test_more_networks_fit_than_dockers_own_pools_hold(docker_engine, sandboxes, count):
    made, api = containers.SandboxResources(Lease(sandboxes.owner, 60), DockerOptions()), docker_engine.api
    try:
        names = [made.create_network(api, str(number)) for number in range(count)]
        subnets = {ip_network(api.inspect_network(name)["IPAM"]["Config"][0]["Subnet"]) for name in names}
    finally:
        containers.remove_sandbox(api, made.id)
    assert len(subnets) == count
    assert all(subnet.subnet_of(ip_network(DockerOptions().address_pool)) for subnet in subnets)


async def test_it_ends_by_itself_when_its_lease_has(sandboxes, docker_engine, monkeypatch):
    monkeypatch.setattr(containers, "GRACE_SECONDS", 0)
    sandbox = sandboxes.new(seconds=2)
    await asyncio.gather(sandbox.start(force_build=False), return_exceptions=True)  # a busy machine may take longer
    assert await sandbox.wait_lost() == "it expired"
    while docker_engine.api.containers(all=True, filters={"label": f"{RUN_LABEL}={sandboxes.owner.run}"}):
        await asyncio.sleep(0.05)


async def test_nothing_typed_inside_is_a_loss(sandboxes):
    sandbox = await sandboxes.start(task={"memory_mb": 64})
    await sandbox.exec("kill -9 -1; kill -9 1; kill 1; kill -STOP 1; kill -9 $$")
    assert (await sandbox.exec("python3 -c 'bytearray(1 << 28)'")).return_code == 137
    await output(sandbox, "(sleep 0 &); sleep 0.2")
    assert "Z" not in await output(sandbox, "ps -eo stat=")
    await sandbox.mark()
    await sandbox.exec("rm -rf --no-preserve-root / 2> /dev/null")
    assert (await sandbox.exec("true")).return_code != 0
    async with sandbox.hand_over(shows_processes=False, in_place=False) as handover:
        assert (await handover.sandbox.exec("test -e /app")).return_code != 0
    assert sandbox.loss() is None


async def test_an_agent_that_has_the_kernel_kill_its_container_causes_no_loss(sandboxes):
    sandbox = await sandboxes.start(task={"memory_mb": 32})
    await output(sandbox, "echo 1000 > /proc/1/oom_score_adj")
    with pytest.raises(RuntimeError, match="Docker"):  # from whichever command runs when the engine notices
        await sandbox.exec("head -c 60M /dev/zero > /dev/shm/full")
        for _ in range(100):
            await sandbox.exec("sleep 0.1")
    assert sandbox.loss() is None


async def test_a_command_that_uses_up_the_processes_is_still_killed_and_spares_other_sandboxes(sandboxes):
    victim, neighbour = await asyncio.gather(sandboxes.start(pids_limit=32), sandboxes.start())
    fill = "import os, time\nfor _ in range(500):\n  try: os.fork() or time.sleep(99)\n  except OSError: break\n"
    result = await victim.exec(f"python3 -c '{fill}print(_, flush=True); time.sleep(99)'", timeout_sec=3)
    assert result.return_code == 124
    assert int(result.stdout or 0) < 32
    assert await output(neighbour, "echo fine") == "fine\n"
    assert await output(victim, "pgrep -c python3 || true") == "0\n"


async def test_a_dead_engine_is_a_loss(tmp_path):
    with private_engine() as engine:
        async with factory_for(tmp_path, {"environment": {"type": "docker"}}) as sandboxes:
            sandbox = await sandboxes.start("FROM debian:bookworm-slim")
            command = asyncio.create_task(sandbox.exec("touch /begun; sleep 999"))
            while not await sandbox.is_file("/begun"):
                pass
            engine.kill()
            with pytest.raises(SandboxLostError):
                await command
            assert "engine" in await sandbox.wait_lost()


async def test_odd_commands_and_long_output(sandbox):
    for command in ("echo \0", "echo \ud800", "echo " + "x" * 3_000_000):
        assert "Cannot run the command" in (await sandbox.exec(command)).stderr
    text = await output(sandbox, r"printf 'start\377'; head -c 10000000 /dev/zero; echo end")
    assert len(text) < OUTPUT_LIMIT + 100
    assert text.startswith("start\ufffd") and text.endswith("end\n")


async def test_transfers_follow_no_link_onto_the_host(sandbox, tmp_path, monkeypatch):
    secret = tmp_path / "secret"
    secret.write_text("the host's")
    await output(sandbox, f"cd /logs/agent; echo kept > a; ln a b; ln -s {secret} c; ln c d; mkfifo e; ln -s a f")
    await sandbox.download_dir("/logs/agent", tmp_path / "logs")
    assert {path.name: path.read_text() for path in (tmp_path / "logs").iterdir()} == {"a": "kept\n", "b": "kept\n"}
    with pytest.raises(FileNotFoundError):
        await sandbox.download_file("/logs/agent/c", tmp_path / "stolen")
    await sandbox.download_file("/logs/agent/f", tmp_path / "linked")
    assert (tmp_path / "linked").read_text() == "kept\n"
    await sandbox.upload_file(tmp_path / "linked", "/logs/agent/c")
    assert secret.read_text() == "the host's"

    monkeypatch.setattr(files, "MAX_DOWNLOAD", 1 << 20)
    await output(sandbox, "truncate -s 1T /logs/agent/sparse")
    with pytest.raises(OSError, match="too much"):
        await sandbox.download_dir("/logs/agent", tmp_path / "logs")


async def test_processes_that_ask_together_share_one_build(sandboxes, docker_engine):
    sandbox = sandboxes.new(f"FROM debian:bookworm-slim\nRUN echo {uuid.uuid4()} > /built; sleep 1")
    command = [sys.executable, "-c", BUILD, str(sandbox.environment_dir)]
    before = len(docker_engine.api.images())
    others = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert len({process.communicate()[0] for process in others}) == 1
    assert [process.returncode for process in others] == [0, 0]
    await sandbox.start(force_build=False)
    await sandbox.stop(delete=True)
    assert len(docker_engine.api.images()) == before + 1


async def test_a_broken_build_shows_its_output(sandboxes):
    with pytest.raises(RuntimeError, match="oh-no"):
        await sandboxes.start("FROM debian:bookworm-slim\nRUN printf 'oh%sno' -; false")


async def test_the_commands_before_the_tests_are_left_out_only_when_they_would_change_nothing(sandbox, monkeypatch):
    await output(sandbox, "mkdir /tests; touch /tests/real /logs/verifier/reward.json; ln -s real /tests/test.sh")
    for command in (REMOVE_REWARDS, MAKE_TESTS_RUNNABLE):
        await output(sandbox, command)
    assert await output(sandbox, "ls /logs/verifier; stat -c %a /tests/real; mv /tests/{real,test.sh}") == "755\n"
    assert [await sandbox.is_dir(path, "root") for path in ("/tests/test.sh", "/absent", "/proc/1")] == [0, 0, 1]

    monkeypatch.setattr(sandbox_module, "run_script", None)
    for command in (REMOVE_REWARDS, MAKE_TESTS_RUNNABLE):
        await output(sandbox, command)
    assert await sandbox.is_dir("/logs/artifacts", "root")


async def test_a_server_that_keeps_its_commands_output_never_blocks_and_other_commands_keep_theirs(sandbox):
    wait = "until [ -e {} ]; do sleep 0.05; done".format
    other = asyncio.create_task(output(sandbox, f"{wait('/done')}; seq 100000"))
    flood = "yes | head -c 1M; yes | head -c 1M >&2; touch /done"
    assert await output(sandbox, f"({wait('/go')}; {flood}) & echo started") == "started\n"
    await output(sandbox, f"touch /go; {wait('/done')}", timeout_sec=60)
    assert (await other).split() == [str(number) for number in range(1, 100001)]


async def test_commands_run_and_are_killed_once_the_working_folder_is_gone(sandbox):
    await output(sandbox, "rmdir /app")
    assert await output(sandbox, "pwd") + await output(sandbox, "pwd", cwd="/app/") == "/\n/\n"
    assert (await sandbox.exec("sleep 999", timeout_sec=0.5)).return_code == 124
    assert await output(sandbox, "mkdir /app; pgrep -cfx 'sleep 999'; true") == "0\n"
    assert await output(sandbox, "pwd") == "/app\n"


async def test_what_the_entrypoint_starts_has_a_head_start(sandboxes):
    sandbox = await sandboxes.start(
        DOCKERFILE + """ENTRYPOINT ["sh", "-c", "(sleep 0.3; : > /up) & exec $0 \\"$@\\""]"""
    )
    await output(sandbox, "test -e /up")


async def test_a_folder_that_is_too_large_to_pack_in_memory_is_uploaded(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_IN_MEMORY", 1)
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / "in" / name).write_text(name)
    await sandbox.upload_dir(tmp_path / "in", "/in")
    assert await output(sandbox, "cat /in/*") == "ab"
