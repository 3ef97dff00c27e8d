"""What becomes of a run's sandboxes when it is stopped or killed, and the commands that clear up by hand."""

import asyncio
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.check import preflight
from skyrl_agent.integrations.harbor.environment import HarborEnvironment
from skyrl_agent.runs.config import RunConfig
from skyrl_agent.runs.folder import RunFolder
from skyrl_agent.sandboxes.docker.containers import DockerInventory, SandboxResources, remove_sandbox
from skyrl_agent.sandboxes.docker.files import make_folders
from skyrl_agent.sandboxes.lease import RUN_LABEL, Lease, Owner
from skyrl_agent.sandboxes.options import DockerOptions
from tests.support.command import PROGRAM, run
from tests.support.tasks import write_task

DOCKER = ["harbor_trial_config.environment.type=docker", "harbor_trial_config.environment.kwargs={}"]
DOCKER += ["harbor_trial_config.agent.name=mini-swe-agent"]


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    """With no arguments, the commands would reap every account that they can reach."""
    for name in [name for name in os.environ if name.startswith(("DAYTONA_", "MODAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MODAL_CONFIG_PATH", os.devnull)


@pytest.fixture
def environment(docker_engine, configure):
    def environment(*overrides):
        config = configure(*DOCKER, *overrides)
        config.run_path.mkdir(exist_ok=True)
        return HarborEnvironment(config, config.run_path)

    return environment


def listed(*arguments):
    return json.loads(run("sandboxes", *arguments, "--json").stdout)


def parts(engine, owner):
    return {part.get("Id") or part["Name"] for part in engine.leftovers(f"{RUN_LABEL}={owner.run}")}


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
async def test_a_killed_runs_next_start_reaps_its_orphans_and_a_signal_leaves_none(
    sandboxes, docker_engine, tmp_path, number
):
    waits = "#!/bin/bash\nuntil [ -e /go ]; do sleep 0.1; done; echo 0 > /logs/verifier/reward.txt\n"
    task = write_task(tmp_path / "task", test=waits, more={"solution/solve.sh": "#!/bin/bash\n"})
    (tmp_path / "recipe.yaml").write_text(f"""
        run_dir: {tmp_path}/evaluation
        data: {{val_data: {task}}}
        generator: {{max_turns: 1, eval_n_samples_per_prompt: 2}}
        harbor_trial_config:
          environment: {{type: docker, kwargs: {{default_memory_mb: 128}}}}
          agent: {{name: mini-swe-agent, kwargs: {{mode: text, system_template: a, instance_template: b}}}}
    """)
    owner, bystander = Owner.of(tmp_path / "evaluation"), await sandboxes.start()

    def new_containers(process, earlier, count):
        filters = {"label": f"{RUN_LABEL}={owner.run}"}
        while len(found := {each["Id"] for each in docker_engine.api.containers(filters=filters)} - earlier) < count:
            assert process.poll() is None
            time.sleep(0.1)
        return found

    @contextmanager
    def running_two(earlier):
        command = [PROGRAM, "eval", tmp_path / "recipe.yaml", "--endpoint", "solutions"]  # which loads no model
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                (preflights,) = new_containers(process, earlier, 1)
                make_folders(docker_engine.api, preflights, {"/go": 0o755})
                new_containers(process, earlier | {preflights}, 2)
                yield process
            finally:
                process.kill()

    with running_two(set()) as process:
        process.kill()
    orphans = parts(docker_engine, owner)
    assert [row["state"] for row in listed("list") if row["run"] == owner.run] == ["ended"] * 2
    with running_two(orphans) as process:
        assert not orphans & parts(docker_engine, owner)
        assert [row["state"] for row in listed("list") if row["run"] == owner.run] == ["live"] * 2
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert parts(docker_engine, owner) == set()
    assert (await bystander.exec("true")).return_code == 0


async def test_reap_spares_live_runs_and_other_machines_unless_named(sandboxes, docker_engine, tmp_path):
    owners = {name: Owner.of(tmp_path / name) for name in ("live", "ended")}
    owners["unknown"] = Owner("0123456789abcdef", tmp_path / "far", "another-machine")
    await asyncio.gather(*(sandboxes.start(owner=owner) for owner in owners.values()))
    stranger = docker_engine.api.create_container("debian:bookworm-slim")["Id"]

    def actions(*arguments):
        return {row["state"]: row["action"] for row in listed("reap", *arguments)}

    def remaining():
        return {name for name, owner in owners.items() if parts(docker_engine, owner)}

    with RunFolder(tmp_path / "live", RunConfig(), {}).owned():
        assert owners["ended"].run in run("sandboxes", "list").stdout
        assert actions("--dry-run") == {"live": "spared", "unknown": "spared", "ended": "would remove"}
        assert remaining() == set(owners)
        assert actions()["ended"] == "removed"
        assert remaining() == {"live", "unknown"}
        named = ("--run", tmp_path / "live", "--run", owners["unknown"].run, "--provider", "docker")
        assert actions(*named) == {"live": "spared", "unknown": "removed"}
        assert remaining() == {"live"}
    docker_engine.api.remove_container(stranger)  # which raises if it has gone


async def test_a_worker_labels_as_its_driver_who_removes_what_it_leaves(
    environment, docker_engine, tmp_path, monkeypatch
):
    driver, owner = environment(), Owner.of(tmp_path / "run")
    (task,) = driver.load_tasks([write_task(tmp_path / "task")])
    async with driver.running([]):
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        async with environment().trials.unstarted(task) as sandbox:
            await sandbox.start(force_build=False)
        assert parts(docker_engine, owner)
    assert parts(docker_engine, owner) == set()
    assert Owner.of_driver(tmp_path / "run") is None
    await sandbox.stop(delete=True)


async def test_a_run_that_moves_to_another_machine_reaps_its_orphans_but_a_copy_does_not(
    environment, sandboxes, docker_engine, tmp_path, monkeypatch
):
    async with environment().running([]):
        shutil.copytree(tmp_path / "run", tmp_path / "as it was killed")
    shutil.copytree(tmp_path / "as it was killed", tmp_path / "run", dirs_exist_ok=True)
    await sandboxes.start()
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    async with environment(f"run_dir={tmp_path / 'as it was killed'}").running([]):
        assert parts(docker_engine, sandboxes.owner)
    async with environment().running([]):
        assert parts(docker_engine, sandboxes.owner) == set()


async def test_images_are_counted_built_ahead_listed_and_removed(environment, tmp_path, monkeypatch, caplog):
    for name, variant in {"a": 1, "b": 1, "c": 2, "d": 3}.items():
        write_task(tmp_path / "tasks" / name, dockerfile=f"LABEL variant={tmp_path.name}-{variant}")
    inventory, driver = DockerInventory({}), environment()
    before, tasks = set(await inventory.images()), driver.load_tasks([tmp_path / "tasks"])
    monkeypatch.setattr(DockerInventory, "image_quota", 2)
    async with driver.running(tasks):
        with caplog.at_level(logging.INFO, preflight.__name__):
            await driver.prepare(tasks)
        await driver._building
    assert "need 3 distinct images" in caplog.text
    first, second = (image.name for image in set(await inventory.images()) - before)  # no more than the quota

    assert {first, second} <= {row["name"] for row in listed("images")}
    assert {row["action"] for row in listed("remove-images", "--all", "--dry-run")} == {"would remove"}
    assert "not one of ours" in run("sandboxes", "remove-images", first, "debian:bookworm-slim", expect=2).stderr
    assert [image.name for image in set(await inventory.images()) - before] == [second]


async def test_a_dead_engine_or_an_unknown_option_stops_a_run_at_once(environment, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"kwargs\.pid_limit.*pids_limit"):
        await environment("harbor_trial_config.environment.kwargs.pid_limit=5").prepare([])
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(UserError, match="environment: Docker does not answer"):
        await environment().prepare([])
    assert "skipped docker" in run("sandboxes", "list").stderr
    assert "does not answer" in run("sandboxes", "reap", "--provider", "docker", expect=1).stderr
    assert "must be one of" in run("sandboxes", "list", "--provider", "dokcer", expect=2).stderr
    assert listed("list", "--recipe", "quickstart") == []


PAUSE = """
import os, signal, sys
from skyrl_agent.sandboxes.docker import containers, engine
with containers.paused(engine.connect(), sys.argv[1]):
    os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_a_container_whose_run_was_killed_while_it_was_paused_is_woken(sandbox, docker_engine):
    assert subprocess.run([sys.executable, "-c", PAUSE, sandbox.container_id]).returncode == -signal.SIGKILL
    while docker_engine.api.inspect_container(sandbox.container_id)["State"]["Paused"]:
        await asyncio.sleep(0.05)
    assert (await sandbox.exec("true")).return_code == 0


async def test_a_process_first_removes_what_any_run_left_past_its_expiry(sandboxes, docker_engine, monkeypatch):
    owners = [Owner(run, Path("/far"), "another-node") for run in ("expired", "current")]
    made = [
        SandboxResources(Lease(owner, seconds), DockerOptions())
        for owner, seconds in zip(owners, (-3600, 3600), strict=True)
    ]
    for resources in made:
        resources.create_network(docker_engine.api, "default")
    monkeypatch.setattr("skyrl_agent.sandboxes.docker.sandbox._cleaned", set())
    await sandboxes.start()
    left = [len(parts(docker_engine, owner)) for owner in owners]
    remove_sandbox(docker_engine.api, made[1].id)
    assert left == [0, 1]
