"""Run by test_network.py, on a "host" that is a network namespace with a cable to one other and no way out."""

import socket
import subprocess
import sys
import threading
import uuid

import pytest
from harbor.models.task.config import NetworkPolicy

from skyrl_agent.errors import UserError
from tests.support.isolated import IP, IS_ISOLATED, SERVER, network_here

assert IS_ISOLATED
pytestmark = pytest.mark.parametrize("sandboxes", ["overlay"], indirect=True)

FETCH = "cat < /dev/tcp/mirror.test/8000"
# All are addresses of the machine at the other end of the cable. The first of LAN is in the host's own subnet.
INTERNET, LAN = "203.0.113.5", ["192.0.2.2", "10.1.2.3", "172.16.0.9", "192.168.7.7", "100.64.0.3"]
PROBE = f"for to in {INTERNET} {' '.join(LAN)}; do cat < /dev/tcp/$to/{{}} > /dev/null && echo $to; done"


def answer_names(server, address):
    while query := server.recvfrom(512):
        data, client = query
        question = data[12 : data.index(0, 12) + 5]
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address) if question[-3] == 1 else b""
        server.sendto(data[:2] + b"\x81\x80\0\1\0" + bytes([bool(record), 0, 0, 0, 0]) + question + record, client)


@pytest.fixture(scope="module", autouse=True)
def host(tmp_path_factory):
    """Both machines serve port 8000. The host's name server is on its loopback, as systemd's is."""
    settings = tmp_path_factory.mktemp("dns") / "resolv.conf"
    settings.write_text("nameserver 127.0.0.53\n")
    with network_here() as machines, socket.socket(type=socket.SOCK_DGRAM) as names:
        subprocess.run(["mount", "--bind", settings, "/etc/resolv.conf"], check=True)  # in this mount namespace only
        for address in (INTERNET, *LAN[1:]):
            subprocess.run(machines[1].command([IP, "address", "add", address, "dev", "cable"]), check=True)
        names.bind(("127.0.0.53", 53))
        threading.Thread(target=answer_names, args=(names, machines[1].address), daemon=True).start()
        servers = [
            subprocess.Popen(machine.command([sys.executable, "-c", SERVER]), stdout=subprocess.PIPE)
            for machine in machines
        ]
        assert all(server.stdout.readline() for server in servers)
        yield machines[0]
        for server in servers:
            server.kill()
            server.communicate()


async def test_an_episode_and_its_tests_reach_another_machine_by_name(sandboxes, running):
    sandbox = await sandboxes.start(episode_network=True)
    assert (await sandbox.exec(f"{FETCH}; sleep 999 &")).stdout == "hello"
    async with sandbox.hand_over(shows_processes=False, in_place=False) as handover:
        assert (await handover.sandbox.exec(FETCH)).stdout == "hello"
    assert running("slirp4netns")
    await sandbox.stop(delete=True)
    assert not running("slirp4netns")


async def test_the_hosts_own_servers_are_out_of_reach(sandboxes, host):
    with socket.create_connection(("127.0.0.1", 8000)) as client:
        assert client.recv(5) == b"hello"
    sandbox = await sandboxes.start(episode_network=True)
    assert (await sandbox.exec("ip route flush type prohibit")).return_code not in (0, 127)
    for address in ("127.0.0.1", "0.0.0.0", "10.0.2.2", "10.0.2.3", host.address):
        result = await sandbox.exec(f"cat < /dev/tcp/{address}/8000", timeout_sec=5)
        assert result.return_code != 0 and result.stdout == "", address
    assert "prohibit 169.254.0.0/16" in (await sandbox.exec("ip route")).stdout


async def test_on_the_host_stand_in_builds_have_the_network_and_episodes_do_not(sandboxes, monkeypatch):
    dockerfile = f'FROM base\nSHELL ["bash", "-c"]\nRUN {FETCH} > /fetched # {uuid.uuid4()}'
    with pytest.raises(UserError, match="build_network=true"):
        await sandboxes.start(dockerfile, build_network=False)
    with pytest.raises(UserError, match=r"a machine of your own network.*build_network=true"):
        await sandboxes.start(dockerfile)
    monkeypatch.setenv("PIP_INDEX_URL", "http://mirror.test:8000/simple")
    sandbox = await sandboxes.start(dockerfile)
    assert (await sandbox.exec(f"cat /fetched; {FETCH}; tail -n +2 /proc/net/route")).stdout == "hello"


async def test_a_real_image_is_built_and_run_with_the_network_but_not_the_hosts_servers(sandboxes, small_root, host):
    own = ("127.0.0.1", "10.0.2.2", "10.0.2.3", host.address)
    probe = "; ".join([*(f"cat < /dev/tcp/{address}/8000" for address in own), FETCH])
    dockerfile = f"FROM base\nRUN {{ {probe}; {PROBE.format(8000)}; }} > /fetched; true # "
    options = {"stand_ins": {"*": str(small_root)}}
    sandbox = await sandboxes.start(dockerfile + "default", **options)
    assert (await sandbox.exec(f"cat /fetched; {probe}")).stdout.split() == await reached(sandbox) == [INTERNET]
    sandbox = await sandboxes.start(dockerfile + "open", build_network=True, episode_network=True, **options)
    assert (await sandbox.exec("cat /fetched")).stdout.split() == [f"hello{INTERNET}", *LAN]
    assert await reached(sandbox) == [INTERNET, *LAN]


async def reached(sandbox, port=8000, **options):
    return (await sandbox.exec(PROBE.format(port), **options)).stdout.split()


async def test_a_configured_mirror_or_url_opens_only_its_own_port_on_the_lan(sandboxes, monkeypatch, tmp_path):
    (tmp_path / ".npmrc").write_text(f"# http://{LAN[3]}:8000\nregistry=http://{LAN[1]}:8000/\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("https_proxy", f"{LAN[2]}:8000")
    monkeypatch.setenv("RAY_DASHBOARD_URL", f"http://{LAN[3]}:8000")
    monkeypatch.setenv("PIP_INDEX_URL", "http://mirror.test/simple")
    sandbox = await sandboxes.start(episode_network="internet")
    assert (await sandbox.exec("ip rule del priority 30")).return_code not in (0, 127)
    for mode in ("no-network", "public"):
        await sandbox.set_network_policy(NetworkPolicy(network_mode=mode))
    assert await reached(sandbox) == [INTERNET, *LAN[1:3]]
    assert await reached(sandbox, port=80) == [INTERNET, LAN[0]]
    await sandbox.exec("sleep 999 &")
    async with sandbox.hand_over(shows_processes=False, in_place=False) as handover:
        judge = {"OPENAI_BASE_URL": f"http://{LAN[4]}:8000/v1"}
        assert await reached(handover.sandbox, env=judge) == [INTERNET, *LAN[1:3], LAN[4]]


async def test_the_network_follows_the_mode_of_each_phase(sandboxes, host):
    closed, public = NetworkPolicy(network_mode="no-network"), NetworkPolicy(network_mode="public")
    sandbox = await sandboxes.start(episode_network=True, network_policy=closed)
    for policy, answer in ((public, "hello"), (closed, ""), (public, "hello")):
        await sandbox.set_network_policy(policy)
        assert (await sandbox.exec(f"{FETCH}; cat < /dev/tcp/{host.address}/8000")).stdout == answer


async def test_a_task_that_forbids_the_network_gets_none(sandboxes):
    sandbox = await sandboxes.start(episode_network=True, network_policy=NetworkPolicy(network_mode="no-network"))
    result = await sandbox.exec("tail -n +2 /proc/net/route; cat < /dev/tcp/192.0.2.2/8000")
    assert result.stdout == "" and "unreachable" in result.stderr
