"""Agents inside the fake clouds' sandboxes, whose public URL is a tunnel to the gateway."""

import asyncio
import re
import socket
from contextlib import suppress

import pytest

from skyrl_agent.episode import Limit, Outcome
from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.environment import HarborEnvironment
from tests.support.daytona import daytona_cloud
from tests.support.modal import modal_cloud
from tests.support.tasks import write_task

on_daytona = pytest.mark.parametrize("cloud", ["daytona"], indirect=True)


@pytest.fixture(params=["daytona", "modal"])
def cloud(request):
    with {"daytona": daytona_cloud, "modal": modal_cloud}[request.param]() as cloud:
        yield cloud


class Tunnel:
    """Passes bytes to the gateway, from one port on this machine and in each of the cloud's sandboxes."""

    def __init__(self, cloud):
        self.gateways, self.servers = [], []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.is_down = False
        self.overrides = [f"generator.gateway.public_url=http://127.0.0.1:{self.port}/", "generator.gateway.port=1"]
        boot = cloud.boot

        async def boot_with_a_way_out(box, context):
            await boot(box, context)
            await self.serve(await box.machine.listen(self.port))

        cloud.boot = boot_with_a_way_out

    async def serve(self, listener):
        self.servers.append(await asyncio.start_server(self._pass_on, sock=listener))

    async def _pass_on(self, reader, writer):
        async def copy(source, target):
            with suppress(OSError):
                while not self.is_down and (data := await source.read(2**16)):
                    target.write(data)
            target.close()

        back, forth = await asyncio.open_connection("127.0.0.1", self.gateways[0].url.rpartition(":")[2])
        await asyncio.gather(copy(reader, forth), copy(back, writer))


@pytest.fixture
async def tunnel(cloud):
    tunnel = Tunnel(cloud)
    await tunnel.serve(tunnel.listener)
    yield tunnel
    for server in tunnel.servers:
        server.get_loop().call_soon_threadsafe(server.close)


async def test_it_calls_the_public_url_within_its_turns_and_no_file_keeps_the_secret(
    play, command, cloud, tunnel, tmp_path, caplog
):
    script = ["echo $OPENAI_BASE_URL | tee /logs/artifacts/address", "echo 42 > answer", "rm answer"]
    overrides = [*cloud.overrides, *tunnel.overrides, f"harbor_trial_config.trials_dir={tmp_path / 'kept'}"]
    episode, _ = await play(command(), script, *overrides, "generator.max_turns=2", on_gateway=tunnel.gateways.append)
    assert (episode.reward, episode.verdict.limit, cloud.live) == (1, Limit.TURNS, [])
    secret = re.fullmatch(rf"> http://127.0.0.1:{tunnel.port}/(\w{{48}})/v1\s*", episode.messages[2]["content"])[1]
    kept = [path.read_text() for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    assert f"http://127.0.0.1:{tunnel.port}/REDACTED/v1\n" in kept
    assert secret not in f"{kept}{episode.verdict}{caplog.text}"


@on_daytona
@pytest.mark.parametrize("ending", ["", "; true"], ids=["it crashes", "it gives up quietly"])
async def test_a_tunnel_that_breaks_fails_the_episode_and_is_no_zero(play, command, cloud, tunnel, ending):
    def script(*_):
        tunnel.is_down = True
        return "true"

    overrides = [*cloud.overrides, *tunnel.overrides, "generator.retries.max_attempts=1"]
    episode, _ = await play(command(command().line + ending), script, *overrides, on_gateway=tunnel.gateways.append)
    assert (episode.outcome, "public_url has stopped answering" in episode.verdict.error) == (Outcome.FAILED, True)


@on_daytona
@pytest.mark.parametrize(
    ("keys", "toml", "named"),
    [
        ([], "", "public_url: is not set, and command runs inside"),
        (["public_url=http://127.0.0.1:9"], "", "Set generator.gateway.port"),
        (["public_url=tunnel", "port=9"], "", "public_url: is not a plain address"),
        (["public_url=http://127.0.0.1:9", "port=9"], "[environment]\nnetwork_mode = 'no-network'", "network is off"),
    ],
)
async def test_a_sandbox_with_no_way_to_the_model_is_never_started(
    configure, command, cloud, tmp_path, keys, toml, named
):
    with pytest.raises(UserError, match=named):
        config = configure(*command().overrides, *cloud.overrides, *(f"generator.gateway.{key}" for key in keys))
        environment = HarborEnvironment(config, config.run_path)
        await environment.prepare(environment.load_tasks([write_task(tmp_path / "task", toml=toml)]))
    assert not cloud.boxes
