"""The simulator of `cluster-model` drives the real scheduler, so it must follow that code."""

import asyncio
from dataclasses import replace

import pytest

from benchmarks import cluster_model
from tests.support.virtual_time import SkippingLoop


@pytest.mark.parametrize("name", cluster_model.POLICIES)
def test_each_policy_trains_whole_batches_and_no_part_outlasts_its_step(name, monkeypatch):
    monkeypatch.setattr(cluster_model, "TASKS", 2)
    monkeypatch.setitem(cluster_model.WORKLOADS, "brief", (2, 20, 20))
    policy = replace(cluster_model.POLICIES[name], tasks_a_step=1)
    found = asyncio.run(cluster_model.simulate(policy, "brief", steps=4), loop_factory=SkippingLoop)
    assert found["episodes"] == 2 * cluster_model.SAMPLES
    assert 0 < found["update"] < found["step"] > found["prefill"] + found["decode"] > 0
