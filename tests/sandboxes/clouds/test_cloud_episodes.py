"""Whole episodes: the real generator, limiter, trial, harness and grader, on the fake clouds."""

import random

import pytest

from skyrl_agent.episode import Outcome
from skyrl_agent.errors import RunError
from skyrl_agent.integrations.harbor.environment import HarborEnvironment
from skyrl_agent.rollout.generator import Generator
from skyrl_agent.sandboxes.cloud import TIMEOUTS, Timeouts
from tests.support.scripted import ScriptedEngine, gateway_for
from tests.support.tasks import CHECK_ANSWER, write_task

with_mini_swe = pytest.mark.parametrize("harness", ["text"], indirect=True)
on_daytona = pytest.mark.parametrize("cloud", ["daytona"], indirect=True)


@pytest.mark.parametrize("harness", [pytest.param("json", marks=pytest.mark.long), "text"], indirect=True)
async def test_an_episode_that_is_first_refused_is_graded_with_no_retry_used(cloud, play, harness, tmp_path):
    cloud.fail("create", "busy", times=1)
    script = [harness.run("echo 42 > /app/answer; env > /logs/artifacts/env"), harness.finish()]
    episode, _ = await play(harness, script, *cloud.overrides, f"harbor_trial_config.trials_dir={tmp_path / 'kept'}")
    assert (episode.reward, episode.attempts, len(cloud.boxes), cloud.live) == (1, 1, 1, [])
    files = [path for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    assert b"HOME=" in (inside := next(path for path in files if path.name == "env").read_bytes())
    assert cloud.kind.upper().encode() not in inside
    assert not any(cloud.key.encode() in path.read_bytes() for path in files)


@with_mini_swe
async def test_bad_credentials_stop_the_run_at_once(cloud, play, harness, caplog, tmp_path):
    cloud.environ.setenv("DAYTONA_API_KEY" if cloud.kind == "daytona" else "MODAL_TOKEN_SECRET", key := "not-the-key")
    with caplog.at_level("DEBUG"), pytest.raises(RunError, match="refused the credentials") as stopped:
        await play(harness, [harness.finish()], *cloud.overrides, f"harbor_trial_config.trials_dir={tmp_path / 'kept'}")
    written = "".join(path.read_text() for path in (tmp_path / "kept").rglob("*") if path.is_file())
    assert (cloud.asked.total(), key in f"{stopped.value}{caplog.text}{written}") == (1, False)


@with_mini_swe
async def test_an_outage_in_mid_episode_fails_it_and_is_no_zero(cloud, play, harness, monkeypatch):
    monkeypatch.setattr(TIMEOUTS, "down", 0.2)

    def reply(*_):
        cloud.fail("exec result transfer status", "down")
        return harness.run("echo 42 > /app/answer")

    episode, _ = await play(harness, reply, *cloud.overrides, "generator.retries.max_attempts=1")
    assert (episode.outcome, episode.reward, cloud.live) == (Outcome.FAILED, None, [])


@with_mini_swe
async def test_an_agent_that_shuts_its_sandbox_down_scores_zero(cloud, play, harness):
    async def reply(_, call):
        if not call:
            await cloud.run(cloud.end(cloud.live[0], "exited"))
        return harness.finish()

    episode, _ = await play(harness, reply, *cloud.overrides, "generator.max_turns=1")
    assert (episode.reward, episode.attempts, cloud.live) == (0, 1, [])


@with_mini_swe
@on_daytona
async def test_an_episode_on_a_drained_runner_is_played_again(cloud, play, harness):
    async def reply(_, call):
        if len(cloud.boxes) == 1 and cloud.live[0].state == "running":
            await cloud.run(cloud.end(cloud.live[0], "exited", is_asked_for=True))
        return harness.run("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo 42 > /app/answer")

    episode, _ = await play(harness, reply, *cloud.overrides)
    assert (episode.reward, episode.attempts, cloud.live) == (1, 2, [])


@with_mini_swe
@pytest.mark.parametrize(
    "damage",
    [
        "cat /dev/zero > /big; head -c 4096 /dev/zero > /small",
        pytest.param("mkdir /many; seq -f /many/%.0f 50000 | xargs touch 2> /dev/null", marks=pytest.mark.long),
        pytest.param("rm -r /app", marks=pytest.mark.long),
    ],
    ids=["bytes", "files", "folder"],
)
async def test_an_episode_that_fills_its_disk_or_deletes_its_folder_is_graded_as_it_stands(
    cloud, play, harness, tmp_path, damage
):
    cloud.storage_mb, cloud.sandbox_options["loop_devices"] = 64, True
    steps = [f"echo 42 > /answer; echo kept > /logs/artifacts/note; {damage}", "echo $((6 * 111))"]
    script, kept = [*map(harness.run, steps), harness.finish()], f"harbor_trial_config.trials_dir={tmp_path / 'kept'}"
    episode, _ = await play(harness, script, *cloud.overrides, kept, test=CHECK_ANSWER.replace("/app", ""))
    assert (episode.reward, episode.attempts, "666" in str(episode.messages)) == (1, 1, True), episode.verdict
    assert [path.read_text() for path in (tmp_path / "kept").rglob("note")] == ["kept\n"]


@with_mini_swe
async def test_a_separate_verifiers_sandbox_is_waited_for(cloud, play, harness):
    cloud.is_inert = True

    def reply(*_):
        cloud.fail("create", "busy", times=2)
        return harness.finish()

    task = {"toml": '[verifier]\nenvironment_mode = "separate"\n', "more": {"tests/Dockerfile": "FROM verifier\n"}}
    episode, _ = await play(harness, reply, *cloud.overrides, **task)
    assert (episode.reward, episode.attempts, cloud.asked["create"], cloud.live) == (1, 1, 4, [])


@pytest.fixture
def crowd(cloud, harness, configure, tmp_path):
    async def crowd(quota, concurrency, count, seconds):
        cloud.quota, cloud.retry_after, cloud.is_inert = quota, 1, True
        limits = (f"generator.rate_limit.max_concurrency={concurrency}", f"generator.n_samples_per_prompt={count}")
        patient = "harbor_trial_config.agent.kwargs.command_timeout_sec=600"
        config = configure(*harness.overrides, *cloud.overrides, *limits, patient)
        environment, lengths = HarborEnvironment(config, config.run_path), random.Random(0)

        def reply(*_):
            return harness.run(f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; sleep {lengths.uniform(*seconds):.1f}")

        async with gateway_for(ScriptedEngine(reply)) as gateway:
            generator = Generator(environment, gateway, config.generator, max_seq_len=100_000)
            (group,) = await generator.play(environment.load_tasks([write_task(tmp_path / "task")]), "train", "seed")
        outcomes = [(episode.reward, episode.attempts, episode.verdict.error) for episode in group.episodes]
        assert outcomes == [(1, 1, None)] * count
        assert (len(cloud.boxes), cloud.peak, cloud.live, cloud.builds) == (count, quota, [], 1)
        assert cloud.refusals

    return crowd


@on_daytona
@with_mini_swe
async def test_more_episodes_than_the_quota_all_finish(cloud, crowd):
    await crowd(quota=4, concurrency=12, count=12, seconds=(0.1, 0.3))
    assert len(cloud.snapshots) == 1


@pytest.mark.long
@pytest.mark.timeout(3600)
@on_daytona
@with_mini_swe
async def test_1000_episodes_at_512_keep_a_quota_of_64_busy(cloud, crowd, monkeypatch):
    for name, value in vars(Timeouts()).items():
        monkeypatch.setattr(TIMEOUTS, name, value)
    await crowd(quota=64, concurrency=512, count=1000, seconds=(20, 40))
    print(f"{cloud.busy_share():.1%} of the quota was busy; {cloud.refusals} refusals")
    assert cloud.busy_share() >= 0.85


@on_daytona
async def test_only_the_training_tasks_take_a_place_among_the_snapshots(cloud, configure, tmp_path):
    images = {"train": "ENV A=1", "held": "ENV A=2"}
    for name, dockerfile in images.items():
        write_task(tmp_path / name, dockerfile=dockerfile)
    config = configure(*cloud.overrides, f"data.train_data={tmp_path}/train", f"data.val_data={tmp_path}/held")
    environment = HarborEnvironment(config, config.run_path)
    for name in images:
        async with environment.trials.unstarted(environment.load_tasks([str(tmp_path / name)])[0]) as sandbox:
            await sandbox.build_image()
    assert len(cloud.snapshots) == 1
