"""A Ray cluster of two nodes. The tests that use it run in a second pytest, inside namespaces with no route out.

To work on them, skip the relay: `python -m tests.support.isolated pytest tests/cluster -x`.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster.stand_ins import start_node
from tests.support.isolated import IS_ISOLATED, isolated, network_here

_REPORTS = "TESTS_REPORTS"


@pytest.fixture(scope="session")
def machines():
    with (
        network_here() as pair,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short, since Ray puts sockets there
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", "the-test-clusters-token")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield pair


@pytest.fixture(scope="session")
def ray_address(machines):
    """Each node has four GPUs in name only. No real GPU has these ids, so ranks fall back to gloo."""
    address = f"{machines[0].address}:6379"
    start_node(machines[0], "--head", "--include-dashboard=false", gpus="98,99,100,101")
    start_node(machines[1], f"--address={address}", gpus="70,71,72,73")
    return address


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if IS_ISOLATED:
        return
    relayed = [item for item in items if "machines" in getattr(item, "fixturenames", ())]
    run = functools.cache(functools.partial(_run_isolated, config, [item.nodeid for item in relayed]))
    for item in relayed:
        items[items.index(item)] = stand_in = _Relayed.from_parent(item.parent, name=item.name, run=run)
        stand_in.add_marker(pytest.mark.timeout(1300))


def pytest_runtest_logreport(report):
    if path := os.environ.get(_REPORTS):
        with Path(path).open("a") as file:
            details = "\n".join([report.longreprtext, report.caplog, report.capstderr])
            print(json.dumps([report.nodeid, report.passed, details]), file=file)


class _Relayed(pytest.Item):
    """Gives the outcome of its namesake in the second pytest. The first one to run waits for them all."""

    def __init__(self, *, run, **arguments):
        super().__init__(**arguments)
        self._run = run

    def runtest(self):
        reports, output = self._run()
        phases = [(passed, details) for nodeid, passed, details in reports if nodeid == self.nodeid]
        if failures := [details for passed, details in phases if not passed]:
            pytest.fail("\n".join(failures), pytrace=False)
        if len(phases) != 3:  # set-up, call and tear-down
            pytest.fail(f"the isolated pytest did not finish this test:\n{output}", pytrace=False)

    def reportinfo(self):
        return self.path, None, self.name


def _run_isolated(config, nodeids):
    with tempfile.NamedTemporaryFile("r") as reports, tempfile.TemporaryFile("w+", errors="replace") as output:
        command = ["timeout", "1200", sys.executable, "-m", "pytest", "--timeout=600", "-pno:cacheprovider", "--long"]
        command += nodeids
        environment = os.environ | {_REPORTS: reports.name}
        subprocess.run(isolated(command), cwd=config.rootpath, env=environment, stdout=output, stderr=output)
        output.seek(0)
        return [json.loads(line) for line in reports], output.read()[-8000:]
