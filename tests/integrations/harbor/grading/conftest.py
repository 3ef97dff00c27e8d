import pytest

from tests.support.daytona import daytona_cloud
from tests.support.modal import modal_cloud


@pytest.fixture
def harness():
    from tests.integrations.harbor.conftest import Harness

    return Harness("text")


@pytest.fixture(params=["local", pytest.param("docker", marks=pytest.mark.long)])
def sandbox(request):
    """The overrides that choose it."""
    if request.param == "local":
        yield []
    elif request.param == "docker":
        request.getfixturevalue("docker_engine")
        yield ["harbor_trial_config.environment.type=docker"]
    else:
        with {"daytona": daytona_cloud, "modal": modal_cloud}[request.param]() as cloud:
            yield cloud.overrides


@pytest.fixture
def act(play, harness, sandbox):
    """Plays an episode in which the agent runs `commands`."""

    async def act(*commands, overrides=(), **task):
        script = [*map(harness.run, commands), harness.finish()]
        return (await play(harness, script, *sandbox, *overrides, **task))[0]

    return act
