import asyncio

import pytest

from skyrl_agent.episode import Outcome
from skyrl_agent.sandboxes import cloud as archives
from skyrl_agent.sandboxes.cloud import TIMEOUTS
from skyrl_agent.sandboxes.commands import OUTPUT_LIMIT
from skyrl_agent.sandboxes.modal import HARBORS_APP, ModalInventory
from skyrl_agent.sandboxes.protocol import SandboxLostError
from tests.support.modal import modal_cloud
from tests.support.sandbox_factory import output

with_mini_swe = pytest.mark.parametrize("harness", ["text"], indirect=True)


@pytest.fixture
def cloud():
    with modal_cloud() as cloud:
        yield cloud


@pytest.fixture
def inert(cloud):
    cloud.is_inert = True


@pytest.mark.parametrize(
    ("status", "is_lost"),
    [
        ("INTERNAL_FAILURE", True),
        ("MEMORY_MANAGER_EVICTION", True),
        ("MEMORY_THRASHING_EVICTION", False),
        ("KERNEL_OOM_KILL", False),
    ],
)
async def test_the_same_exit_code_is_a_loss_only_if_modal_caused_it(inert, cloud, sandbox, status, is_lost):
    await cloud.evict(cloud.live[0], status)
    with pytest.raises(SandboxLostError if is_lost else RuntimeError):
        await sandbox.exec("true")
    assert bool(sandbox.loss()) is is_lost


@with_mini_swe
async def test_an_evicted_episode_is_played_again(cloud, play, harness):
    async def reply(messages, call):
        if not call and len(cloud.boxes) == 1:
            await cloud.evict(cloud.live[0])
        return harness.run("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo 42 > answer")

    episode, _ = await play(harness, reply, *cloud.overrides)
    assert (episode.outcome, episode.reward, episode.attempts) == (Outcome.COMPLETED, 1, 2)


@with_mini_swe
async def test_an_episode_whose_list_of_changed_files_passes_the_output_limit_keeps_its_reward(cloud, play, harness):
    deep = "for _ in {1..12}; do mkdir $(printf %0250d); cd *0; done"
    script = [harness.run(f"echo 42 > answer; {deep}; touch {{0..{OUTPUT_LIMIT // 3000}}}"), harness.finish()]
    episode, _ = await play(harness, script, *cloud.overrides)
    assert (episode.outcome, episode.reward) == (Outcome.COMPLETED, 1), episode.verdict


async def test_an_outage_in_mid_command_loses_no_output_and_runs_nothing_twice(cloud, sandbox, until):
    with cloud.holding("result") as reached:
        command = asyncio.create_task(sandbox.exec("echo ran >> log; cat log; seq 300000 >&2; exit 3"))
        await until(reached.is_set)
        cloud.fail("result", "down")
    await until(lambda: not sandbox.lease.clock.is_running)
    cloud.recover()
    result = await command
    assert (result.stdout, result.return_code, sandbox.loss()) == ("ran\n", 3, None)
    assert result.stderr.split() == [str(number) for number in range(1, 300001)]


async def test_a_start_that_gets_no_answer_is_a_loss(inert, cloud, sandbox):
    cloud.fail("exec", "down", times=11)  # as many as the SDK makes
    with pytest.raises(SandboxLostError, match="whether a command had started"):
        await sandbox.exec("true")


@pytest.mark.parametrize("command", ["sleep 999", "exec >&- 2>&-; sleep 999"])
async def test_a_worker_that_dies_unnoticed_by_the_control_plane_is_a_loss(cloud, sandbox, until, monkeypatch, command):
    monkeypatch.setattr(TIMEOUTS, "down", 0.2)
    asked = cloud.asked["result"]
    running = asyncio.create_task(sandbox.exec(command, timeout_sec=600))
    await until(lambda: cloud.asked["result"] > asked + 3)  # both streams, the wait and a poll
    await cloud.disconnect_worker(cloud.live[0])
    with pytest.raises(SandboxLostError):
        await running


async def test_commands_end_without_their_input_their_server_or_their_folder(sandbox):
    assert await output(sandbox, "cat; (while echo . >&2; do sleep 0.1; done) & echo started") == "started\n"
    assert await output(sandbox, f": {'é' * 100_000}; cat; pwd") == "/app\n"
    await output(sandbox, "rmdir /app")
    assert await output(sandbox, "pwd") == "/\n"


async def test_the_images_own_folder_is_the_default_however_its_dockerfile_names_it(new):
    sandbox = new("FROM debian:bookworm-slim\nENV HERE=/srv/here\nWORKDIR $HERE\n")
    await sandbox.start(force_build=False)
    assert await output(sandbox, "pwd; rmdir $HERE") + await output(sandbox, "pwd") == "/srv/here\n/\n"


async def test_a_file_past_the_limit_is_not_downloaded(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_DOWNLOAD", 2**20)
    await output(sandbox, "truncate -s 2M big")
    with pytest.raises(OSError, match="too much to download"):
        await sandbox.download_file("/app/big", tmp_path / "out/big")
    assert (list((tmp_path / "out").iterdir()), sandbox.loss()) == ([], None)


async def test_memory_is_limited_unless_harbors_policy_says_otherwise(inert, cloud, new):
    for options in (
        {},
        {"task": {"memory_mb": 512}},
        {"task": {"memory_mb": 512}, "memory_enforcement_policy": "request"},
    ):
        await new(**options).start(force_build=False)
    resources = [box.request.definition.resources for box in cloud.live]
    assert [(each.memory_mb, each.memory_mb_max) for each in resources] == [(128, 4096), (512, 512), (512, 0)]


async def test_harbors_options_reach_modal_and_the_inventory_follows_the_app(inert, cloud, new, inventory):
    await new(app_name="mine", sandbox_timeout_secs=77, region="eu", volumes={"/data": "v"}).start(force_build=False)
    await new(task={"docker_image": "debian:bookworm-slim"}).start(force_build=False)
    mine, default = cloud.live
    definition = mine.request.definition
    volumes = {mount.mount_path: mount.volume_id for mount in definition.volume_mounts}
    assert (mine.lifetime, definition.scheduler_placement.regions, volumes) == (77, ["eu"], {"/data": "vo-v"})
    assert default.request.app_id == f"ap-{HARBORS_APP}"
    assert [found.id for found in await ModalInventory({"app_name": "mine"}).sandboxes()] == [mine.id]
    assert [found.id for found in await inventory.sandboxes()] == [default.id]
