import pytest

from skyrl_agent.cli.tasks import write_scaffold
from skyrl_agent.integrations.harbor import HarborTaskDataset
from skyrl_agent.integrations.harbor.check.checker import check_tasks
from skyrl_agent.sandboxes.lease import RUN_LABEL
from tests.support.tasks import link_as_a_hub_does, save_on_windows


@pytest.mark.long
async def test_a_check_runs_a_task_as_people_save_it_and_leaves_nothing(docker_engine, configure, tmp_path):
    write_scaffold(tmp_path / "café 2")
    tasks = HarborTaskDataset(link_as_a_hub_does(save_on_windows(tmp_path / "café 2"), tmp_path / "blobs"))
    before, reports = docker_engine.leftovers(RUN_LABEL), []
    await check_tasks(tasks, configure("harbor_trial_config.environment.type=docker"), reports.append)
    assert [(report.oracle_reward, report.noop_reward, report.problems) for report in reports] == [(1, 0, [])]
    assert docker_engine.leftovers(RUN_LABEL) == before
