import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from daytona import DaytonaError

from skyrl_agent.errors import ProviderBusyError, UserError
from skyrl_agent.integrations.harbor.check.preflight import check_quotas
from skyrl_agent.integrations.harbor.loading import load_task
from skyrl_agent.integrations.harbor.settings import read_settings
from skyrl_agent.sandboxes import inventory as registry
from skyrl_agent.sandboxes.cloud import TIMEOUTS, FaultKind
from skyrl_agent.sandboxes.daytona.client import diagnose
from skyrl_agent.sandboxes.inventory import StoredImage
from skyrl_agent.sandboxes.protocol import SandboxLostError
from tests.support.daytona import daytona_cloud
from tests.support.tasks import write_task


@pytest.fixture
def cloud():
    with daytona_cloud() as cloud:
        cloud.is_inert = True
        yield cloud


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (DaytonaError("Failed to create sandbox: Total CPU limit exceeded. Maximum allowed: 10", 400), FaultKind.BUSY),
        (DaytonaError("Failed to create sandbox: Total disk limit exceeded", 403), FaultKind.BUSY),
        (DaytonaError("Failed to upload files: 400: disk quota exceeded", 400), None),
        (DaytonaError("Disk request 90GB exceeds maximum allowed per sandbox (10GB)", 400), None),
        (DaytonaError("Failed to create sandbox: entered error state: pip: rate limit exceeded"), None),
        (DaytonaError("Organization is suspended", 403), FaultKind.DENIED),
        (DaytonaError("permission denied", 403, source="DAYTONA_DAEMON"), None),
        (DaytonaError("Bad Gateway", 502), FaultKind.DOWN),
        (DaytonaError("bad request: failed to get runner info: EOF", 400), FaultKind.DOWN),
    ],
)
def test_a_full_quota_is_told_from_a_bad_request_and_a_bad_key(error, kind):
    assert getattr(diagnose(error), "kind", None) is kind


def test_retry_after_is_read_in_each_of_its_forms():
    def wait(headers):
        return diagnose(DaytonaError("", 429, headers)).retry_after

    assert wait({"retry-after": "2", "Retry-After-sandbox-create": "9"}) == 9
    assert 0 < wait({"Retry-After": format_datetime(datetime.now(UTC) + timedelta(hours=1))}) <= 3600
    assert [wait({"Retry-After": value}) for value in ("soon", "nan", "inf", "-1")] == [None] * 4


async def test_a_full_quota_refuses_the_episode_as_a_429_does(cloud, new):
    cloud.quota, cloud.busy = 0, (400, "Total CPU limit exceeded. Maximum allowed: 10.\nUpgrade your tier.")
    with pytest.raises(ProviderBusyError, match="CPU limit"):
        await new().start(force_build=False)


async def test_processes_that_ask_together_share_one_snapshot(cloud, new, until):
    with cloud.holding("build"):  # each finds none, and then asks for one. A loop has a client, as a process does.
        asking = asyncio.gather(*(asyncio.to_thread(asyncio.run, new().build_image()) for _ in range(3)))
        await until(lambda: cloud.asked["build"] == 3)
    await asking
    assert (cloud.builds, len(cloud.snapshots)) == (1, 1)


async def test_a_snapshot_is_for_one_size_of_sandbox(cloud, new):
    for cpus in (1, 2, 1):
        await new(task={"cpus": cpus}).build_image()
    assert len(cloud.snapshots) == 2


@pytest.mark.parametrize(("quota", "kwargs"), [(0, {}), (9, {"auto_snapshot": False})])
async def test_without_room_for_a_snapshot_the_first_sandbox_builds_for_the_rest(cloud, new, until, quota, kwargs):
    cloud.snapshot_quota = quota
    await new(**kwargs).build_image()
    with cloud.holding("answer") as reached:
        starting = asyncio.gather(*(new(**kwargs).start(force_build=False) for _ in range(4)))
        await until(reached.is_set)
        await asyncio.sleep(0.1)
        assert cloud.asked["create"] == 1
    await starting
    assert (cloud.builds, cloud.snapshots, len(cloud.live)) == (1, {}, 4)


@pytest.mark.parametrize(("state", "builds"), [("removed", 2), ("inactive", 1), ("error", 2)])
async def test_a_snapshot_that_is_spoilt_in_mid_run_is_restored(cloud, new, sandbox, state, builds):
    (name,) = cloud.snapshots
    cloud.snapshots[name]["state"] = state
    if state == "removed":
        del cloud.snapshots[name]
    await new().start(force_build=False)
    assert (cloud.builds, cloud.snapshots[name]["state"]) == (builds, "active")


async def test_our_snapshots_are_listed_and_removed_and_no_others(cloud, new, inventory):
    for name in ("the users", "another", "a third"):
        cloud.add_snapshot(name)
    await new().build_image()
    (image,) = await inventory.images()
    for each in (image, image, StoredImage("another", None)):
        await inventory.remove_image(each)
    assert list(cloud.snapshots) == ["the users", "another", "a third"]


async def test_the_inventory_asks_for_a_missing_key(cloud, inventory, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # away from any .env file
    cloud.environ.delenv("DAYTONA_API_KEY")
    with pytest.raises(UserError, match="DAYTONA_API_KEY"):
        await inventory.sandboxes()


async def test_harbors_options_reach_daytona(cloud, new):
    cloud.add_snapshot("for-task")
    options = {"auto_stop_interval_mins": 7, "auto_delete_interval_mins": 0, "connection_pool_maxsize": None}
    await new(snapshot_template_name="for-{name}", network_block_all=True, **options).start(force_build=False)
    sent = {"snapshot": "for-task", "autoStopInterval": 7, "autoDeleteInterval": 0, "networkBlockAll": True}
    assert (cloud.live[0].request.items() >= sent.items(), cloud.builds) == (True, 0)


async def test_a_region_that_keeps_no_stopped_sandboxes_works(cloud, new):
    cloud.only_ephemeral = True
    await new().start(force_build=False)
    assert [box.request["autoDeleteInterval"] for box in cloud.live] == [0]


async def test_a_command_whose_answers_go_missing_runs_once_and_is_not_lost(cloud, new):
    cloud.is_inert = False
    await (sandbox := new()).start(force_build=False)
    cloud.lost_answers = 1
    cloud.fail("result", "down", times=1)
    await sandbox.exec("echo ran >> log")
    assert ((await sandbox.exec("cat log")).stdout, sandbox.loss()) == ("ran\n", None)


async def test_an_outage_of_the_proxy_alone_is_a_loss(cloud, sandbox, monkeypatch):
    monkeypatch.setattr(TIMEOUTS, "down", 0.2)
    cloud.is_proxy_down = True
    with pytest.raises(SandboxLostError, match="proxy"):
        await sandbox.exec("true")


@pytest.mark.parametrize("outage", ["gateway", "api", "database"])
async def test_a_long_outage_is_a_loss_in_each_of_its_forms_and_does_not_stop_the_run(
    cloud, sandbox, monkeypatch, outage
):
    monkeypatch.setattr(TIMEOUTS, "down", 0.3)
    monkeypatch.setattr(TIMEOUTS, "unresponsive", 0)
    cloud.outage = outage
    cloud.fail("*", "down")
    with pytest.raises(SandboxLostError):
        await sandbox.exec("true")
    assert sandbox.lease.refusal is None


@pytest.mark.parametrize(
    ("is_silent_first", "report", "is_loss"),
    [
        (False, {"state": "stopped"}, True),  # a drained runner, or someone at the dashboard
        (False, {"state": "started", "desiredState": "stopped"}, True),
        (False, {"state": "error", "errorReason": "sandbox exited with code 1, reason: out of memory"}, True),
        (True, {"state": "error", "errorReason": "runner: no space left on device"}, True),
        (True, {"state": "archived"}, True),
        (True, {"state": "stopped"}, False),
        (True, {"state": "error", "errorReason": "sandbox exited with code 2, reason: "}, False),
    ],
)
async def test_only_a_sandbox_that_ended_before_daytona_knew_is_the_agents_doing(
    cloud, sandbox, is_silent_first, report, is_loss
):
    cloud.boxes[sandbox.sandbox_id].is_mute = True
    if is_silent_first:
        await sandbox.inner.session.check(is_silent=True)
    cloud.reported[sandbox.sandbox_id] = report
    with pytest.raises(SandboxLostError if is_loss else RuntimeError, match="Daytona reports"):
        await sandbox.exec("true")
    assert bool(sandbox.loss()) == is_loss


@pytest.mark.parametrize("options", [{}, {"auto_delete_interval_mins": 0}])
async def test_an_end_between_commands_is_told_from_a_drained_runner(cloud, new, until, options):
    ended, drained = new(**options), new(**options)
    await asyncio.gather(ended.start(force_build=False), drained.start(force_build=False))
    watching = [asyncio.create_task(each.wait_lost()) for each in (ended, drained)]
    await cloud.shut_down(ended)
    await cloud.drain(drained)
    await until(lambda: ended.sandbox_id not in cloud.reported)
    assert await watching[1] == drained.loss()
    with pytest.raises(RuntimeError):
        await ended.exec("true")
    watching[0].cancel()
    assert ended.loss() is None


@pytest.mark.parametrize("is_cut_short", [False, True])
async def test_a_dead_runner_is_a_loss_though_its_sandboxes_are_reported_as_started(
    cloud, sandbox, until, monkeypatch, is_cut_short
):
    monkeypatch.setattr(TIMEOUTS, "unresponsive", 1000 if is_cut_short else 0)
    monkeypatch.setattr(TIMEOUTS, "removal", 1)
    cloud.dead_runners.add(sandbox.sandbox_id)
    command = asyncio.create_task(sandbox.exec("true"))
    if is_cut_short:  # as by the tests' time limit
        await until(lambda before=cloud.asked["exec"]: cloud.asked["exec"] > before + 1)
        command.cancel()
    await asyncio.gather(command, return_exceptions=True)
    await sandbox.stop(delete=True)
    assert "host at Daytona does not answer" in sandbox.loss()


async def test_sizes_are_rounded_up_to_daytonas_whole_gigabytes(cloud, new):
    await new(task={"memory_mb": 1536, "storage_mb": 512}).start(force_build=False)
    assert (cloud.live[0].request["memory"], cloud.live[0].request["disk"]) == (2, 1)


@pytest.fixture
def quota_warnings(cloud, configure, tmp_path, caplog):
    async def quota_warnings(*overrides, tomls=("",), images=1, concurrency=8, is_inside=False):
        settings = read_settings(configure(*cloud.overrides, *overrides).harbor_trial_config)
        tasks = [load_task(write_task(tmp_path / f"task-{number}", toml=toml)) for number, toml in enumerate(tomls)]
        caplog.clear()
        await check_quotas(settings, tasks, images, concurrency, is_inside=is_inside)
        return "\n".join(record.getMessage() for record in caplog.records if record.name.endswith("daytona.inventory"))

    return quota_warnings


async def test_a_run_is_told_how_many_of_its_sandboxes_fit_and_which_tier_it_needs(cloud, sandbox, quota_warnings):
    assert await quota_warnings(concurrency=256) == ""
    cloud.tier = 3
    assert "249 of its 250 CPUs free, which is room for 249 sandboxes" in await quota_warnings(concurrency=256)
    large = "harbor_trial_config.environment.override_memory_mb=4096"
    assert "room for 124 sandboxes, so episodes will queue. 256 sandboxes at once need more than tier 4" in (
        await quota_warnings(large, concurrency=256)
    )
    cloud.tells_quotas = False
    assert "does not tell this key its quotas. 256 sandboxes at once need tier 4" in await quota_warnings(
        concurrency=256
    )


async def test_a_run_is_told_of_snapshots_that_will_not_fit_beside_the_users_own(cloud, sandbox, quota_warnings):
    cloud.add_snapshot("the users")
    assert await quota_warnings(images=29) == ""
    assert "room for 29 snapshots" in await quota_warnings(images=30)


async def test_what_an_account_can_never_do_stops_a_run(cloud, quota_warnings):
    large = "[environment]\nmemory_mb = 9000\n"
    assert "1 of the 4 tasks cannot start" in await quota_warnings(tomls=[large, "", "", ""])
    with pytest.raises(UserError, match=r"task-0 asks for 9 GB of memory.* may have 8.*override_memory_mb"):
        await quota_warnings(tomls=[large])
    cloud.tier = 2
    assert "only the sites on Daytona's list" in await quota_warnings()
    with pytest.raises(UserError, match="Move to tier 3 or 4"):
        await quota_warnings(is_inside=True)


def test_an_sdk_that_harbor_cannot_import_is_named(monkeypatch):
    monkeypatch.setattr(registry, "version", lambda _: "2.17.0")
    with pytest.raises(UserError, match=r"2\.17\.0.*daytona<1"):
        registry.require_sdk("daytona")
