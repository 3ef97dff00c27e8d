"""The real clients, each in its process, following a metrics file that the test writes."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest

from skyrl_agent.runs.loggers.destinations import LoggedRun
from skyrl_agent.runs.loggers.follower import LoggerTimeouts, following
from skyrl_agent.system.atomic import write_text
from tests.support.loggers import (
    mlflow_run,
    offline_clients,  # noqa: F401
    points,
    tensorboard_points,
    wandb_cloud,
    wandb_points,
    wandb_records,
)

ALL = ["wandb", "tensorboard", "mlflow"]
LONG_TIMEOUTS = LoggerTimeouts(first_retry=0.1, at_the_end=300, after_a_stop=300)
BEFORE = [{"step": 0, "eval/pass@1": 0.25}, {"step": 1, "reward/mean": 0.5, "kl": None}, {"step": 2, "reward/mean": 0}]
AFTER = [BEFORE[0], BEFORE[1] | {"eval/pass@1": 0.5}, {"step": 2, "reward/mean": 1}, {"step": 3, "reward/mean": 0.75}]
"""Step 1 has got its evaluation, and step 2 was taken again."""
LATER = [*AFTER, {"step": 4, "reward/mean": 1}]


def record(folder, rows):
    write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def followed(folder, names, waits=LONG_TIMEOUTS, config=None):
    return following(names, LoggedRun(str(folder), "proj", "first try", "train", config or {}), str, waits)


def for_mlflow(rows):
    return [(step, key.replace("@", "_at_"), value) for step, key, value in points(rows)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.05)


def warnings(caplog):
    return [entry.getMessage() for entry in caplog.records if entry.levelname == "WARNING"]


KILLED_RUN = """
import asyncio, sys
from skyrl_agent.runs.loggers.destinations import LoggedRun
from skyrl_agent.runs.loggers.follower import following

async def main():
    async with following(sys.argv[2:], LoggedRun(sys.argv[1], "proj", "first try", "train", {"lr": 1}), str):
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_a_killed_run_ends_with_the_figures_that_count_and_each_point_once(tmp_path, caplog):
    record(tmp_path, BEFORE)
    with subprocess.Popen([sys.executable, "-c", KILLED_RUN, tmp_path, *ALL]) as killed:
        try:
            await until(lambda: any(tmp_path.glob("mlruns/*/*/metrics/reward/mean")))
            await until(lambda: any("entries" in path.read_text() for path in tmp_path.glob("loggers/wandb.json")))
        finally:
            killed.kill()
    record(tmp_path, BEFORE[:2])
    async with followed(tmp_path, ALL, config={"lr": 2}):
        record(tmp_path, AFTER)

    assert not warnings(caplog)
    assert tensorboard_points(tmp_path / "tensorboard/proj/first try") == points(AFTER)
    assert wandb_points(tmp_path) == points(AFTER)
    records = wandb_records(tmp_path)
    stored = json.loads((tmp_path / "loggers/wandb.json").read_text())
    named = next(entry.run for entry in records if entry.HasField("run"))
    assert (named.run_id, named.project, named.display_name) == (stored["run_id"], "proj", "first try")
    assert stored["format_version"] == 1
    assert not any(entry.HasField("stats") for entry in records)
    run, found = mlflow_run(tmp_path / "mlruns", "proj")
    assert found == for_mlflow(AFTER)
    assert (run.info.run_name, run.info.status) == ("first try", "FINISHED")

    record(tmp_path, LATER)
    async with followed(tmp_path, ["mlflow"], config={"lr": 3}):
        pass
    same, found = mlflow_run(tmp_path / "mlruns", "proj")
    assert (same.info.run_id, found) == (run.info.run_id, for_mlflow(LATER))
    assert (same.data.params["lr"], same.data.tags["resumed_with.lr"]) == ("2", "3")


async def test_wandb_gets_a_new_run_for_a_retaken_step_and_again_what_its_server_lost(tmp_path, monkeypatch, caplog):
    key = "0123456789" * 4
    with wandb_cloud() as cloud:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{cloud.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", key)
        for rows in (BEFORE, AFTER, LATER):
            for history in list(cloud.histories.values())[1:]:
                del history[2:]
            record(tmp_path, rows)
            async with followed(tmp_path, ["wandb"]):
                pass
    assert not warnings(caplog)
    shown = [(cloud.names[run], points(map(json.loads, history))) for run, history in cloud.histories.items()]
    assert shown == [("first try (superseded)", points(BEFORE)), ("first try", points(LATER))]
    assert all(path.endswith(("/graphql", "/file_stream")) for path in cloud.paths), "it sends no telemetry"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


@pytest.mark.long
async def test_a_store_that_breaks_midway_is_warned_of_once_and_catches_up_on_any_name(tmp_path, caplog):
    odd = {"step": 2, "conversations": 1, "conversations/cut": 2, "eval/../a+b/rate": 3, "eval/../a=b/rate": 4}
    record(tmp_path, BEFORE[:1])
    async with followed(tmp_path, ["mlflow"]):
        await until(lambda: any(tmp_path.glob("mlruns/*/*/metrics/eval/*")))
        (obstacle := next(tmp_path.glob("mlruns/*/*/metrics")) / "reward").touch()
        record(tmp_path, [*AFTER[:2], odd])
        await until(lambda: warnings(caplog))
        obstacle.unlink()
    found = mlflow_run(tmp_path / "mlruns", "proj")[1]
    assert found[:3] == for_mlflow(AFTER[:2])
    assert sorted(value for _, _, value in found[3:]) == [1, 2, 3, 4]
    assert len(warnings(caplog)) == 1


@pytest.mark.long
async def test_wandb_that_refuses_figures_midway_is_warned_of_and_catches_up(tmp_path, monkeypatch, caplog):
    with wandb_cloud() as cloud:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{cloud.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        cloud.refuses = True
        record(tmp_path, AFTER)
        async with followed(tmp_path, ["wandb"]):
            await until(lambda: warnings(caplog))
            cloud.refuses = False
    assert points(map(json.loads, *cloud.histories.values())) == points(AFTER)
    (warning,) = warnings(caplog)
    assert "wandb is behind" in warning


@pytest.fixture
def address(monkeypatch):
    """Both services are at a port that refuses; or, once it listens, takes requests and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        port.setblocking(False)
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield port


async def test_a_server_that_is_down_costs_one_warning_and_no_other_logger_its_figures(tmp_path, address, caplog):
    record(tmp_path, AFTER)
    async with followed(tmp_path, ["mlflow", "tensorboard"], LONG_TIMEOUTS):
        pass
    (warning,) = warnings(caplog)
    assert warning.startswith("trainer.logger: mlflow is behind: ") and "127.0.0.1" in warning
    assert tensorboard_points(tmp_path / "tensorboard/proj/first try") == points(AFTER)


@pytest.mark.parametrize(
    ("name", "is_stopped"), [("wandb", True), ("wandb", False), pytest.param("mlflow", True, marks=pytest.mark.long)]
)
async def test_a_server_that_hangs_holds_up_neither_a_stop_nor_the_end(tmp_path, address, caplog, name, is_stopped):
    address.listen()
    record(tmp_path, AFTER)
    waits = LoggerTimeouts(
        answer=3600, at_the_end=3600 if is_stopped else 0.1, after_a_stop=0.1 if is_stopped else 3600
    )
    connections = []

    async def run():
        async with followed(tmp_path, [name], waits):
            connections.append((await asyncio.get_running_loop().sock_accept(address))[0])
            if is_stopped:
                asyncio.current_task().cancel()
                await asyncio.Event().wait()

    await asyncio.wait([task := asyncio.create_task(run())])
    assert task.cancelled() if is_stopped else task.exception() is None
    (warning,) = warnings(caplog)
    assert "still sending 0.1 seconds after" in warning
    with connections[0] as connection:  # its client is gone too
        while await asyncio.get_running_loop().sock_recv(connection, 65536):
            pass


async def test_a_client_that_gives_no_answer_is_ended_and_warned_of_while_the_run_goes_on(tmp_path, address, caplog):
    address.listen()
    record(tmp_path, AFTER)
    async with followed(tmp_path, ["mlflow"], LoggerTimeouts(answer=0.5, first_retry=3600, at_the_end=0)):
        await until(lambda: warnings(caplog))
    (warning,) = warnings(caplog)
    assert "no answer for 0.5 seconds" in warning
