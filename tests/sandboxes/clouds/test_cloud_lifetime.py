import asyncio
import sys
from pathlib import Path

import pytest
from modal._utils.name_utils import is_valid_tag

from skyrl_agent.cli.sandboxes import RunState, state_of
from skyrl_agent.errors import RunError, UserError
from skyrl_agent.sandboxes import cloud as archives
from skyrl_agent.sandboxes import lease as owner_module
from skyrl_agent.sandboxes.cloud import TIMEOUTS, ProviderSession, Termination
from skyrl_agent.sandboxes.daytona.client import DAYTONA
from skyrl_agent.sandboxes.inventory import StoredSandbox, open_inventory
from skyrl_agent.sandboxes.lease import Owner, current_lease
from skyrl_agent.sandboxes.modal import owner_of, tags_of


@pytest.fixture(autouse=True)
def inert(cloud):
    cloud.is_inert = True


def owner_in(labels):
    return Owner.from_labels(labels) if "skyrl-agent.folder" in labels else owner_of(labels)


def test_modals_tags_hold_any_folder_in_the_form_that_it_states():
    owner = Owner.of(Path("/runs/é and spaces/" + "long" * 30))
    assert all(is_valid_tag(text) for pair in tags_of(owner).items() for text in pair)
    assert owner_of(tags_of(owner)) == owner


def test_a_machine_of_the_same_name_with_a_run_at_the_same_path_is_another_run(tmp_path, monkeypatch):
    ours = Owner.of(tmp_path)
    assert state_of(ours) is RunState.ENDED
    monkeypatch.setattr(owner_module, "_machine", lambda: "another")
    assert (Owner.of(tmp_path).run != ours.run, state_of(ours)) == (True, RunState.UNKNOWN)


async def test_a_folder_that_unpacks_to_too_much_is_not_downloaded(cloud, new, tmp_path, monkeypatch):
    cloud.is_inert = False
    monkeypatch.setattr(archives, "MAX_DOWNLOAD", 2**20)
    sandbox = new()
    await sandbox.start(force_build=False)
    assert (await sandbox.exec("mkdir -p /logs/agent; truncate -s 2M /logs/agent/sparse")).return_code == 0
    with pytest.raises(OSError, match="too much to download"):
        await sandbox.download_dir("/logs/agent", tmp_path / "logs")
    assert not list((tmp_path / "logs").iterdir())


async def test_a_sandbox_that_was_shut_down_from_inside_is_no_loss_once_it_is_deleted():
    endings = iter([Termination("stopped", is_loss=False), Termination("deleted", is_loss=True)])

    async def check_status(_):
        return next(endings)

    session = ProviderSession(DAYTONA, current_lease(), check_status)
    session.open()
    for _ in range(2):
        await session.check()
    assert (session.loss, next(endings, None)) == (None, None)


async def test_a_sandbox_carries_its_runs_labels_beside_the_users_and_expires_soon_after_its_lease(cloud, new):
    sandbox = new(labels={"team": "a", "skyrl-agent.run": "another"})
    await sandbox.start(force_build=False)
    (box,) = cloud.live
    assert box.labels.items() >= {"team": "a", "harbor.managed": "true"}.items()
    assert owner_in(box.labels) == sandbox.lease.owner
    assert 1000 < box.lifetime < 1400


@pytest.mark.parametrize("step", ["building", "create", "answer", "exec"])
async def test_a_start_that_is_cancelled_again_and_again_leaves_nothing(cloud, new, until, step):
    sandbox = new(task={"workdir": "/work"})
    with cloud.holding(step) as reached:
        starting = asyncio.create_task(sandbox.start(force_build=False))
        await until(reached.is_set)
        for _ in range(3):
            starting.cancel()
            await asyncio.sleep(0.01)
        if step != "create":  # it is found and removed without waiting for the provider's answer
            await asyncio.wait([starting])
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert (len(cloud.boxes), cloud.live, sandbox.loss()) == (step != "building", [], None)


async def test_a_stop_in_mid_creation_ends_the_start_and_leaves_nothing(cloud, new, until):
    sandbox = new()
    with cloud.holding("answer") as reached:
        starting = asyncio.create_task(sandbox.start(force_build=False))
        await until(reached.is_set)
        await sandbox.stop(delete=True)
    assert cloud.live == []
    with pytest.raises(RuntimeError, match="stopped while it started"):
        await starting


async def test_a_cancelled_stop_returns_only_once_the_sandbox_is_gone(cloud, sandbox, until):
    with cloud.holding("remove") as reached:
        stopping = asyncio.create_task(sandbox.stop(delete=True))
        await until(reached.is_set)
        stopping.cancel()
        await asyncio.sleep(0.01)
        assert not stopping.done()
    with pytest.raises(asyncio.CancelledError):
        await stopping
    assert (cloud.live, sandbox.loss()) == ([], None)


@pytest.mark.parametrize("fault", ["busy", "down"])
async def test_a_removal_that_is_turned_away_is_asked_for_again(cloud, sandbox, fault):
    cloud.fail("remove", fault, times=2)
    await sandbox.stop(delete=True)
    assert cloud.live == []


async def test_a_removal_that_never_works_is_reported_and_left_to_the_inventory(
    cloud, sandbox, inventory, monkeypatch, caplog
):
    monkeypatch.setattr(TIMEOUTS, "removal", 0.1)
    cloud.fail("remove", "down")
    await sandbox.stop(delete=True)
    assert "sandboxes reap" in caplog.text
    (left,) = await inventory.sandboxes()  # first, or a request that was given up on might still remove it
    cloud.recover()
    await inventory.remove(left)


async def test_an_environment_is_built_once_however_many_ask_and_though_the_first_gives_up(cloud, new, until):
    with cloud.holding("building") as reached:
        first = asyncio.create_task(new().build_image())
        await until(reached.is_set)
        asking = asyncio.gather(new().build_image(), *(new().start(force_build=False) for _ in range(6)))
        if cloud.kind == "daytona":  # the fake Modal would not join the build that was left running
            first.cancel()
    await asyncio.gather(asking, asyncio.wait([first]))
    assert (cloud.builds, len(cloud.live)) == (1, 6)
    await new("FROM debian:bookworm-slim\nENV OTHER=1\n").build_image()
    assert (cloud.builds, len(cloud.live)) == (2, 6)


async def test_a_broken_dockerfile_is_tried_once_and_named(cloud, new):
    cloud.is_inert = False
    broken = [new("FROM debian:bookworm-slim\nRUN echo no such package; false\n") for _ in range(3)]
    errors = await asyncio.gather(*(each.start(force_build=False) for each in broken), return_exceptions=True)
    assert all(isinstance(error, UserError) and "no such package" in str(error) for error in errors)
    assert (cloud.builds, cloud.boxes) == (1, {})


async def test_the_inventory_lists_by_run_and_removes_only_what_is_ours(cloud, new, inventory):
    assert await inventory.sandboxes() == []
    for run in ("/runs/one", "/runs/one", "/runs/one", "/runs/two", "/foreign"):
        await new(run=run).start(force_build=False)
    foreign, owner = cloud.live[-1], Owner.of(Path("/runs/one"))
    foreign.labels.clear()
    assert len(await inventory.sandboxes()) == 4
    found = await inventory.sandboxes(owner.run)
    assert [each.owner for each in found] == [owner] * 3
    for each in (*found, found[0], StoredSandbox(foreign.id, owner, None)):
        await inventory.remove(each)
    assert [str(owner_in(box.labels).folder) for box in cloud.live] == ["/runs/two", "."]


async def test_the_inventory_sits_out_a_rate_limit_and_names_other_faults(cloud, inventory):
    cloud.fail("*", "busy", times=2)
    assert await inventory.sandboxes() == []
    for fault, error in (("denied", UserError), ("down", RunError)):
        cloud.fail("*", fault)
        with pytest.raises(error, match=cloud.kind.title()) as raised:
            await inventory.sandboxes()
        assert cloud.key not in str(raised.value)


def test_a_missing_sdk_gives_the_install_command(cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, cloud.kind, None)
    with pytest.raises(UserError, match=rf"install -e '\.\[{'harbor' if cloud.kind == 'daytona' else 'modal'}\]'"):
        open_inventory(cloud.kind, {})
