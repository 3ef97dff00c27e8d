"""tests/stored_runs holds a run that a release wrote, for each format version. Never write one of them again."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import skyrl_agent
from skyrl_agent.runs.manifest import FORMAT_VERSION
from tests.support.command import REPOSITORY


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REPOSITORY / f"tests/stored_runs/format-{request.param}", tmp_path / "copy"))
    return skyrl_agent.read_run("run")


def test_it_reads_whole(stored):
    assert json.loads((stored.path / "run.json").read_text())["format_version"] <= FORMAT_VERSION
    assert (stored.config["trainer"]["epochs"], stored.model.name) == (1, "global_step_1")
    assert [(row["step"], row.get("reward/mean")) for row in stored.metrics] == [(0, None), (1, 0.25)]
    assert [(e.step, e.phase) for e in stored.episodes()] == [(0, "eval")] * 6 + [(1, "train")] * 12 + [(1, "eval")] * 6
    rows = pq.read_table(stored.path / "episodes/step_000001_train.parquet").to_pylist()
    for episode, row in zip(stored.episodes(step=1, phase="train"), rows, strict=True):
        assert (episode.id, episode.reward) == (row["episode_id"], row["reward"])
        assert episode.messages == json.loads(row["messages"])
        assert [list(s.token_ids) for s in episode.tree.segments] == [s["token_ids"] for s in row["token_tree"]]
    assert skyrl_agent.compare(stored.score(0), stored.score()).pass_rate.second == pytest.approx(1 / 6)
    assert skyrl_agent.compare("run@0", stored) == skyrl_agent.compare(stored.score(0), stored.score())
    assert skyrl_agent.export_trajectories("run", "out", steps=0, phase="eval") == 6


def test_it_resumes_from_its_own_config_and_its_checkpoint_can_be_evaluated(stored):
    before = stored.metrics
    scored = skyrl_agent.evaluate("run/config.yaml", {"trainer.policy.model.path": "run"}, quiet=True)
    assert scored.metrics[0]["eval/pass_rate"] == before[-1]["eval/pass_rate"]
    resumed = skyrl_agent.train("run/config.yaml", "trainer.epochs=2", quiet=True)
    assert resumed.metrics[:2] == before and resumed.metrics[2]["policy/logprob_gap"] < 1e-4


def test_what_is_no_run_or_is_in_a_later_format_is_refused(tmp_path):
    with pytest.raises(skyrl_agent.UserError, match="is not a run folder"):
        skyrl_agent.read_run(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(skyrl_agent.UserError, match="Upgrade"):
        skyrl_agent.read_run(tmp_path)
