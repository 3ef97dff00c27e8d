"""The engine's own network namespace holds every address here, and has no way out."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from skyrl_agent.errors import UserError
from skyrl_agent.sandboxes import firewall
from skyrl_agent.sandboxes.docker import network
from tests.support.isolated import IP, SERVER
from tests.support.sandbox_factory import DOCKERFILE, output

INTERNET, LAN = "203.0.113.5", ["10.1.2.3", "172.16.0.9", "192.168.7.7"]
# A barred address gives no answer at all, so all are tried at once.
PROBE = (
    f"for to in {INTERNET} {' '.join(LAN)}; do for port in 80 8000; do "
    "(timeout 1 bash -c 'cat < /dev/tcp/$0/$1' $to $port | grep -q hello && echo $to:$port) & done; done; wait"
)
PUBLIC = {f"{INTERNET}:80", f"{INTERNET}:8000"}
ALL = {f"{address}:{port}" for address in (INTERNET, *LAN) for port in (80, 8000)}
package_services = firewall._package_services  # before the fixture that takes it away


@pytest.fixture(scope="module", autouse=True)
def servers(docker_engine):
    enter = ["nsenter", f"--net=/proc/{docker_engine.process.pid}/ns/net"]
    for address in (INTERNET, *LAN):
        subprocess.run([*enter, IP, "address", "replace", address, "dev", "lo"], check=True)
    with subprocess.Popen([*enter, sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        assert server.stdout.readline()
        yield
        server.kill()


@pytest.fixture
def proxy(monkeypatch, tmp_path):
    """Docker's client is set up with a proxy on the LAN, and the machine with nothing else."""
    settings = Path(os.environ["DOCKER_CONFIG"], "config.json")
    settings.write_text(json.dumps({"proxies": {"default": {"ftpProxy": f"http://{LAN[0]}:8000"}}}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(firewall, "_package_services", package_services)
    monkeypatch.setattr(firewall, "_look_up", lambda hosts, _: {host: [host] * (host in LAN) for host in hosts})
    yield f"{LAN[0]}:8000"
    settings.unlink()


def probing():
    return f"{DOCKERFILE}RUN ({PROBE}) > /reached # {uuid.uuid4()}\n"


async def reached(sandbox, command=PROBE, **options):
    return set((await output(sandbox, command, **options)).split())


async def test_a_build_and_an_episode_reach_the_internet_and_only_the_configured_ports_of_the_lan(sandboxes, proxy):
    sandbox = await sandboxes.start(probing())
    assert await reached(sandbox, "cat /reached") == {*PUBLIC, proxy}
    assert await reached(sandbox, env={"JUDGE_URL": f"http://{LAN[1]}/v1"}) == {*PUBLIC, proxy, f"{LAN[1]}:80"}


async def test_the_options_open_the_lan_or_close_the_network(sandboxes):
    sandbox = await sandboxes.start(probing(), build_network=True, episode_network=False)
    assert (await reached(sandbox, "cat /reached"), await reached(sandbox)) == (ALL, set())
    sandbox = await sandboxes.start(probing(), build_network=False, episode_network=True)
    assert (await reached(sandbox, "cat /reached"), await reached(sandbox)) == (set(), ALL)


async def test_compose_services_reach_each_other_but_not_the_lan_whoever_starts_them(sandboxes, monkeypatch):
    monkeypatch.setattr(network, "os", SimpleNamespace(geteuid=lambda: 1000))  # so `tc` runs from a container
    side = {"build": {"context": ".", "args": {"A": "1"}}, "command": ["python3", "-m", "http.server", "81"]}
    side |= {"networks": ["default", "own"], "environment": {"INDEX_URL": f"http://{LAN[2]}:8000"}}
    compose = {"services": {"side": side}, "networks": {"own": {"ipam": {"config": [{"subnet": "172.29.7.0/24"}]}}}}
    sandbox = await sandboxes.start(files={"docker-compose.yaml": json.dumps(compose), "Dockerfile": probing()})
    result = await sandbox.service_exec(f"cat /reached; echo; {PROBE}", service="side")
    built, running = (set(part.split()) for part in result.stdout.split("\n\n"))
    assert (built, running) == (PUBLIC, {*PUBLIC, f"{LAN[2]}:8000"})
    await output(sandbox, "curl -s --retry 30 --retry-connrefused --retry-delay 1 side:81")


@pytest.mark.long
async def test_a_dockerfile_that_needs_buildkit_is_built_by_buildah(sandboxes):
    sandbox = await sandboxes.start(f"{DOCKERFILE}RUN <<END\necho $GREETING > here\nEND\n")
    assert await output(sandbox, "cat here") == "hello\n"


async def test_with_no_buildah_such_a_dockerfile_is_refused_with_the_fix(sandboxes, monkeypatch):
    monkeypatch.setattr("skyrl_agent.sandboxes.local.buildah.shutil", SimpleNamespace(which=lambda _: None))
    with pytest.raises(UserError, match=r"needs BuildKit.*build_network=true.*install_buildah"):
        await sandboxes.start(f"{DOCKERFILE}COPY --chmod=755 Dockerfile /\n")
