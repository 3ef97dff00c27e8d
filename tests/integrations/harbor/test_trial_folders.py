"""What is left of trials on the disk."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from skyrl_agent.episode import Group
from skyrl_agent.integrations.harbor import trial_folders
from skyrl_agent.integrations.harbor.trial_folders import TrialFolders
from skyrl_agent.runs.episodes import read_episodes, row_of, write_episodes
from tests.support.scripted import assert_trains_what_was_sampled
from tests.support.tasks import save_on_windows, write_task

terminus = pytest.mark.parametrize("harness", ["json"], indirect=True)


@terminus
async def test_a_graded_trial_is_stored_in_the_parquet_file_and_leaves_no_folder(play, harness, tmp_path):
    test = "#!/bin/bash\ncd /logs/verifier; echo 1 > reward.txt; echo details > report.txt; seq 100000 > long.txt"
    episode, _ = await play(harness, [harness.finish()], test=test)
    write_episodes(tmp_path / "episodes.parquet", [Group(episode.task, [episode])], 1, "train")
    files = next(read_episodes(tmp_path / "episodes.parquet")).verdict.files
    assert files["verifier/report.txt"] == "details\n"
    assert (len(files["verifier/long.txt"]), files["verifier/long.txt"][-7:]) == (2**14, "100000\n")
    assert json.loads(files["result.json"])["verifier_result"]["rewards"]["reward"] == 1
    assert not (tmp_path / "run").exists()


@terminus
@pytest.mark.parametrize("keeps_all", [False, True])
async def test_no_key_or_token_is_written(play, harness, tmp_path, monkeypatch, keeps_all):
    monkeypatch.setenv("JUDGE_API_KEY", "s3cret-from-a-variable")
    overrides = [
        "harbor_trial_config.agent.kwargs.llm_kwargs.api_key=s3cret-from-the-config",
        "harbor_trial_config.verifier.env={RENAMED: '${JUDGE_API_KEY}'}",
        "generator.retries.max_attempts=1",
        *([f"harbor_trial_config.trials_dir={tmp_path}/run/all"] if keeps_all else []),
    ]
    during = []

    def script(*_):
        during.extend((tmp_path / "run").rglob("*"))
        return harness.finish()

    broken = "#!/bin/bash\necho the key is $RENAMED; echo nan > /logs/verifier/reward.txt"  # a failed trial is kept
    episode, _ = await play(harness, script, *overrides, test=broken)
    kept = "".join(path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file())
    for text in (kept, repr(episode.verdict)):
        assert "the key is REDACTED" in text and "s3cret" not in text
    assert ("127.0.0.1" in kept, "/REDACTED/v1" in kept, during) == (True, True, [])


@pytest.mark.parametrize("harness", ["text"], indirect=True)
async def test_a_tasks_key_that_the_model_read_trains_exactly_and_is_stored_nowhere(play, harness, tmp_path):
    key = "dummy-key-0123456789"
    toml = f'[environment.env]\nSERVICE_TOKEN = "{key}"\n[verifier.env]\nJUDGE_API_KEY = "j{key[::-1]}"\n'
    test = "#!/bin/bash\necho judged with $JUDGE_API_KEY; echo 1 > /logs/verifier/reward.txt"
    script = [harness.run("echo it is $SERVICE_TOKEN"), harness.finish()]
    keep = f"harbor_trial_config.trials_dir={tmp_path}/run/all"
    episode, engine = await play(harness, script, keep, toml=toml, test=test)
    assert f"it is {key}" in engine.prompts()[-1]
    assert_trains_what_was_sampled(episode.tree, engine.sampled[episode.id])

    kept = "".join(path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file())
    row = row_of(episode)
    for text in (kept, repr(row)):
        assert "judged with REDACTED" in text.replace("[", "") and key not in text and key[::-1] not in text
    assert "it is REDACTED" in row["messages"] and (row["token_tree"], row["reward"]) == ([], 1)


def test_failures_are_kept_up_to_a_number_and_a_size_across_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_folders, "MAX_KEPT", 2)
    for number in range(3):
        folders = TrialFolders(tmp_path, keeps_all=False)
        (agent := folders.scratch / str(number) / "agent").mkdir(parents=True)
        (agent.parent / "exception.txt").write_text("why")
        (agent / "link").symlink_to(__file__)
        for name in range(12):
            (agent / str(name)).write_bytes(b"x" * 2**21)
        folders.close(str(number), str, has_failed=True)
        assert not agent.parent.exists()
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*.txt")) == [
        "0/exception.txt",
        "1/exception.txt",
    ]
    assert sum(path.stat().st_size for path in tmp_path.glob("0/agent/*")) == 2**23


def test_the_folders_of_a_killed_process_are_removed_and_those_of_a_live_one_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    live = TrialFolders(tmp_path, keeps_all=False)
    start = f"from {trial_folders.__name__} import *; f = TrialFolders(Path(), keeps_all=False); f.scratch; os._exit(0)"
    assert live.scratch.exists()
    subprocess.run([sys.executable, "-c", start], check=True)
    assert len(list(tmp_path.iterdir())) == 2
    later = TrialFolders(tmp_path, keeps_all=False)
    assert {later.scratch, live.scratch} == set(tmp_path.iterdir())


FULL_DISK = """
import asyncio, os, sys
from pathlib import Path
from harbor.models.trial.config import AgentConfig
from skyrl_agent.integrations.harbor import HarborTaskDataset
from skyrl_agent.integrations.harbor.sandboxes.local.environment import LocalSandbox
from skyrl_agent.integrations.harbor.settings import read_settings
from skyrl_agent.integrations.harbor.trial import Trials

async def filling(self, source_dir, target_dir, upload=LocalSandbox.upload_dir):
    os.system("cat /dev/zero > $TMPDIR/filler")
    await upload(self, source_dir, target_dir)

async def main():
    LocalSandbox.upload_dir = filling
    trials = Trials(read_settings({"environment": {"kwargs": {"stand_ins": {"*": "host"}}}}), Path("run"))
    for task in HarborTaskDataset("tasks"):
        try:
            async with trials.run(task, None, agent=AgentConfig(name="oracle")):
                print("went on to be judged")
        except OSError as error:
            print(error)

asyncio.run(main())
"""


@pytest.mark.long
def test_a_full_temporary_folder_fails_a_trial_or_its_normalized_copy(tmp_path):
    write_task(tmp_path / "tasks/a", more={"solution/solve.sh": "#!/bin/bash\necho 42 > /app/answer"})
    save_on_windows(write_task(tmp_path / "tasks/b", more={"environment/data": "x" * 2**21}))
    (tmp_path / "small").mkdir()
    script = 'export TMPDIR=$PWD/small; mount -t tmpfs -o size=4m small small && exec "$0" -c "$1"'
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    done = subprocess.run(
        [*unshare, "sh", "-c", script, sys.executable, FULL_DISK], cwd=tmp_path, capture_output=True, text=True
    )
    assert ["set TMPDIR" in line for line in done.stdout.splitlines()] == [True, True], done


def test_a_disk_that_the_trials_own_logs_filled_is_no_excuse(tmp_path, monkeypatch):
    folders = TrialFolders(tmp_path, keeps_all=False)
    (folders.scratch / "trial").mkdir()
    assert not folders.lacks_room("trial")
    monkeypatch.setattr(trial_folders, "_LEAST_FREE_BYTES", 2**62)
    assert folders.lacks_room("trial")
    with (folders.scratch / "trial/log").open("wb") as log:
        log.truncate(2**27)
    assert not folders.lacks_room("trial")
