"""Each limit is first shown to hold against a load that ends by itself. Only then comes one that does not."""

import asyncio
import itertools
import logging
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from skyrl_agent.errors import UserError
from skyrl_agent.sandboxes.local import limits, machine
from skyrl_agent.sandboxes.local.cache import Cache
from skyrl_agent.sandboxes.local.cgroups import PREFIX, sweep_groups
from skyrl_agent.sandboxes.local.processes import members
from skyrl_agent.sandboxes.options import LocalOptions
from skyrl_agent.sandboxes.protocol import SandboxLostError
from tests.support.leaps import until_running

FALLBACK = {"cgroups": False, "loop_devices": False}
KILLED = 137
HOG = "perl -e 'push @all, q(x) x 1e6 for 1..%d; sleep %d'"
GRADE = "echo 1 > /logs/verifier/reward.txt && cat /logs/verifier/reward.txt"

pytestmark = pytest.mark.parametrize("sandboxes", ["overlay"], indirect=True)


@pytest.fixture(params=[{}, FALLBACK], ids=["best", "fallback"])
def options(request):
    return request.param


def support_of(sandboxes, options):
    return machine.prepare(LocalOptions(cache_dir=sandboxes.cache_dir, overlay=sandboxes.overlay, **options))[1]


def groups_of(sandboxes):
    parents = support_of(sandboxes, {}).cgroups.values()
    return [parent.path / f"{PREFIX}{path.stem}" for parent in parents for path in sandboxes.leftovers()]


async def assert_costs_nothing_more(sandbox, neighbour):
    async with sandbox.hand_over(shows_processes=False, in_place=False) as handover:
        assert (await handover.sandbox.exec(GRADE)).stdout == "1\n"
    assert (await neighbour.exec("head -c 1M /dev/zero > file && cat built.txt")).stdout == "built\n"
    assert sandbox.loss() is None


async def test_a_memory_hog_is_killed(sandboxes, sandbox, options):
    hog = await sandboxes.start(task={"memory_mb": 4096}, override_memory_mb=64, **options)
    await hog.mark()
    assert (await hog.exec(HOG % (20, 0))).return_code == 0
    assert (await hog.exec(HOG % (200, 30))).return_code == KILLED
    if "memory" in support_of(sandboxes, options).cgroups:
        assert (await hog.exec("tail /dev/zero")).return_code == KILLED
    await assert_costs_nothing_more(hog, sandbox)


async def test_folders_in_memory_are_bounded(sandboxes, options):
    sandbox = await sandboxes.start(task={"memory_mb": 32}, **options)
    assert "No space left" in (await sandbox.exec("head -c 40M /dev/zero > /dev/shm/file")).stderr
    assert (await sandbox.exec("stat -c %s /dev/shm/file && rm /dev/shm/file")).stdout == f"{16 << 20}\n"
    assert "Read-only" in (await sandbox.exec("echo > /dev/null && echo > /dev/file")).stderr


async def test_a_fork_bomb_stays_in_its_sandbox(sandboxes, sandbox, options, inside_only):
    bomb = await sandboxes.start(task={"cpus": 0.25}, max_processes=20, **options)
    await bomb.mark()
    fork = "perl -e 'for (1..%d) { $pid = fork // last; $pid or sleep 30, exit; push @all, $pid } print 0 + @all; %s'"
    end = "kill 9, @all; wait for @all"
    assert (await bomb.exec(fork % (10, end))).stdout == "10"
    if support_of(sandboxes, options).holds_processes:
        assert (await bomb.exec(fork % (60, end))).stdout == "19"
        await bomb.exec(inside_only + "exec perl -e 'fork and exit; fork, select undef, undef, undef, 0.05 while 1'")
        async with asyncio.timeout(60):
            while len(members(proc := Path(f"/proc/{bomb.inner.init_pid}/root/proc"))) < 20:
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.2)
        assert len(members(proc)) == 20
    else:
        assert (await bomb.exec(fork % (60, "sleep 30"))).return_code == KILLED
    await assert_costs_nothing_more(bomb, sandbox)


@pytest.mark.parametrize("overlay", [True, False])
async def test_a_filled_disk_is_the_sandboxs_own(sandboxes, sandbox, options, overlay):
    sandboxes.overlay = overlay
    full = await sandboxes.start(task={"storage_mb": 8}, **options)
    await full.mark()
    assert (await full.exec("head -c 7M /dev/zero > fits && rm fits")).return_code == 0
    assert (await full.exec("head -c 20M /dev/zero > big")).return_code != 0
    assert int((await full.exec("stat -c %s big || echo 0")).stdout) < 14 << 20
    assert (await full.exec("rm -f big; yes > endless")).return_code != 0
    await full.exec("rm -f endless; yes > endless &")
    await assert_costs_nothing_more(full, sandbox)


async def test_many_files_and_nameless_ones_count_too(sandboxes, options, monkeypatch):
    monkeypatch.setattr(limits, "_RECOUNT", 0.2)  # other tests free room on the same disk meanwhile
    sandbox = await sandboxes.start(task={"storage_mb": 8}, **options)
    for name in ("part$n", "/dev/fd/$fd"):
        fill = f"exec {{fd}}> gone; rm gone; head -c 1M /dev/zero > {name} || exit 1"
        assert (await sandbox.exec(f"for n in {{1..30}}; do {fill}; done; sleep 30")).return_code in (1, KILLED)
        assert int((await sandbox.exec("du -sm . | cut -f1; rm -f part*")).stdout) < 14


async def test_an_episode_that_uses_up_its_files_is_graded_as_it_stands(sandboxes, options, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_RECOUNT", 0.2)
    sandbox = await sandboxes.start(task={"storage_mb": 8}, **options)
    await sandbox.mark()
    assert (await sandbox.exec("echo ok > work; mkdir m; cd m; seq 20000 | xargs touch && sleep 30")).return_code
    assert (await sandbox.exec("cat work")).stdout == "ok\n"
    (tmp_path / "test.sh").write_text(f"cat work; {GRADE}")
    async with sandbox.hand_over(shows_processes=False, in_place=False) as handover:
        await handover.sandbox.upload_file(tmp_path / "test.sh", "/tests/test.sh")
        assert (await handover.sandbox.exec("bash /tests/test.sh")).stdout == "ok\n1\n"


async def test_a_large_sandbox_is_lost_to_save_the_rest_when_the_hosts_disk_runs_short(
    sandboxes, sandbox, options, monkeypatch
):
    large, statvfs = await sandboxes.start(**options), os.statvfs
    await large.exec("head -c 20M /dev/zero > large")
    command = asyncio.create_task(large.exec("sleep 60"))
    await until_running("sleep 60")
    blocks = itertools.cycle(range(4000, 3000, -1))
    monkeypatch.setattr(limits, "RESERVE", 18 << 20)
    monkeypatch.setattr(
        os, "statvfs", lambda path: os.statvfs_result((*(info := statvfs(path))[:4], next(blocks), *info[5:]))
    )
    with pytest.raises(SandboxLostError, match="is full"):
        await command
    assert (await sandbox.exec("cat built.txt")).stdout == "built\n"


async def test_a_download_is_no_larger_than_the_disk(sandboxes, tmp_path):
    sandbox = await sandboxes.start(task={"storage_mb": 4})
    await sandbox.exec("cd /logs/artifacts; head -c 1M /dev/zero > 0; for n in {1..20}; do ln 0 $n; done")
    await sandbox.download_dir("/logs/artifacts", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 4


async def test_an_endless_yes_costs_its_own_time(sandboxes, sandbox):
    loud = await sandboxes.start(task={"cpus": 0.25})
    await loud.mark()
    result = await loud.exec("yes >&2 & yes", timeout_sec=0.3)
    assert result.return_code == 124 and len(result.stdout) < 5 << 20
    await loud.exec("yes &")
    await assert_costs_nothing_more(loud, sandbox)


async def test_cpu_time_is_held_or_the_demand_for_it_refused(sandboxes, options):
    sandbox = sandboxes.new(task={"cpus": 0.1}, cpu_enforcement_policy="limit", **options)
    if "cpu" not in support_of(sandboxes, options).cgroups:
        with pytest.raises(UserError, match="cpu_enforcement_policy: a hard limit needs a cpu cgroup"):
            await sandbox.start(force_build=False)
        return
    await sandbox.start(force_build=False)
    result = await sandbox.exec("TIMEFORMAT=%P; time timeout 0.6 sh -c 'while :; do :; done'")
    assert float(result.stderr) < 30


async def test_a_sibling_has_limits_of_its_own(sandboxes, options):
    sandbox = await sandboxes.start(task={"memory_mb": 64, "storage_mb": 8}, **options)
    await sandbox.exec("sleep 999 &")
    async with sandbox.hand_over(shows_processes=True, in_place=False) as handover:
        assert (await handover.sandbox.exec(HOG % (200, 30))).return_code == KILLED
        assert (await handover.sandbox.exec("head -c 100M /dev/zero > big")).return_code != 0
    assert (await sandbox.exec("pgrep -c sleep")).stdout == "1\n"


async def test_a_limit_that_makes_no_sense_is_named(sandboxes):
    with pytest.raises(UserError, match=r"memory_mb is 0.*at least 16"):
        await sandboxes.start(task={"memory_mb": 0})
    with pytest.raises(UserError, match=r"kwargs\.max_processes"):
        sandboxes.new(max_processes=0)


async def test_what_the_kernel_does_not_hold_is_said_once(sandboxes, caplog, monkeypatch):
    monkeypatch.setattr(machine, "_said", set())
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            await sandboxes.start(**FALLBACK)
    said = machine.describe_limits(LocalOptions(cache_dir=sandboxes.cache_dir, **FALLBACK))
    assert "only a watchdog holds memory" in said and said.endswith("nothing holds CPU")
    assert ("processes (rlimit)" in said) == (os.geteuid() != 0)
    assert [said in record.getMessage() for record in caplog.records if record.name == machine.__name__] == [True]


async def test_root_gets_all_that_the_machine_has(sandboxes):
    support = support_of(sandboxes, {})
    has_loops = os.access("/dev/loop-control", os.W_OK) and " /dev devtmpfs " in Path("/proc/mounts").read_text()
    assert support.disks == (has_loops and bool(shutil.which("mkfs.ext4", path="/usr/sbin:/sbin")))
    writable = {name for name in ("memory", "pids", "cpu") if os.access(f"/sys/fs/cgroup/{name}", os.W_OK)}
    assert writable <= support.cgroups.keys()


TRAINER = """
import asyncio, sys
from skyrl_agent.sandboxes.local import cache, container, host, limits, machine, namespaces
from skyrl_agent.sandboxes.local.processes import members
from skyrl_agent.sandboxes.options import LocalOptions

async def main():
    options = LocalOptions(cache_dir=sys.argv[1])
    (layering, support), folder = machine.prepare(options), cache.Cache(options.cache_dir)
    held = limits.Limits(support, 1 << 26, 1 << 26, 20, 1)
    image = await host.host_image(folder, layering)
    sandbox = container.Container(namespaces.ContainerSpec(folder, layering, image, "test", (), held))
    await sandbox.start()
    print((await sandbox.run(["bash", "-c", "sleep 999 &"], "/", {})).return_code, flush=True)
    input()

asyncio.run(main())
"""


def loop_devices_of(folders):
    found = []
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        try:
            found += [path] * any(scratch.stem in path.read_text() for scratch in folders)
        except OSError:
            continue
    return found


def has_members(group):
    with suppress(OSError):  # any trainer on the machine may sweep it
        return bool((group / "cgroup.procs").read_text())
    return False


@pytest.mark.parametrize("next_cache", [None, "same", "another"])
async def test_no_group_mount_or_device_is_left(sandboxes, tmp_path, next_cache):
    support, is_killed = support_of(sandboxes, {}), next_cache is not None
    if is_killed:
        pipe = asyncio.subprocess.PIPE
        argv = [sys.executable, "-c", TRAINER, str(sandboxes.cache_dir)]
        trainer = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe)
        assert await trainer.stdout.readline() == b"0\n"
    else:
        sandbox = await sandboxes.start()
        await sandbox.exec("sleep 999 &")
    scratch, groups = sandboxes.leftovers(), groups_of(sandboxes)
    sweep_groups(support.cgroups.values())
    assert all(path.exists() for path in groups) and len(loop_devices_of(scratch)) == support.disks
    assert scratch[0].stem not in Path("/proc/self/mountinfo").read_text()
    if is_killed:
        trainer.kill()
        await trainer.wait()
        async with asyncio.timeout(60):
            while any(map(has_members, groups)):
                await asyncio.sleep(0.02)
        if next_cache == "another":
            machine.prepare(LocalOptions(cache_dir=tmp_path / "cache"))
            assert not any(path.exists() for path in groups)
        Cache(sandboxes.cache_dir).sweep()
    else:
        async with sandbox.hand_over(shows_processes=True, in_place=False) as handover:
            await handover.sandbox.exec("sleep 999 &")
            scratch, groups = sandboxes.leftovers(), groups_of(sandboxes)
        await sandbox.stop(delete=True)
    assert not any(path.exists() for path in groups)
    async with asyncio.timeout(30):
        while loop_devices_of(scratch):
            await asyncio.sleep(0.02)
