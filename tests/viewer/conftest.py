import threading

import httpx
import pytest

from skyrl_agent.viewer.server import Viewer
from tests.support.viewed import write_run


@pytest.fixture
def run_dir(tmp_path):
    return write_run(tmp_path / "runs" / "shown")


@pytest.fixture
def viewer(run_dir):
    with Viewer(run_dir) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(viewer):
    """Loading certificates is slow. So is a first answer that imports something, on a busy machine."""
    with httpx.Client(base_url=viewer.url, verify=False, trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture
def ask(client):
    return lambda name, **query: client.get(f"api/{name}", params=query).raise_for_status().json()
