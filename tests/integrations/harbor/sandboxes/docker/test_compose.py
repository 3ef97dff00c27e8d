import asyncio

from skyrl_agent.integrations.harbor.sandboxes.docker import belongings
from skyrl_agent.integrations.harbor.sandboxes.owner import RUN_LABEL
from tests.support.sandbox_factory import output

FILES = {
    "docker-compose.yaml": """
services:
  main:
    environment: {PRICE: "$$5"}
    depends_on: {web: {condition: service_healthy}}
    volumes: ["shared:/shared"]
  web:
    build: {context: web, args: {WORD: served}}
    container_name: shop
    ports: ["8080:80"]
    command: python3 -m http.server 80 --directory /site
    healthcheck: {test: "curl -s localhost", interval: 300ms, retries: 500}
    volumes: ["shared:/shared", /scratch]
volumes: {shared: {name: fixed}}
""",
    "web/Dockerfile": "FROM debian:bookworm-slim\nARG WORD\nRUN mkdir /site && echo $WORD > /site/page",
}


def everything(api):
    volumes = [volume["Name"] for volume in api.volumes()["Volumes"] or ()]
    return {*volumes, *(part["Id"] for part in [*api.containers(all=True), *api.networks()])}


async def test_episodes_of_a_compose_task_are_apart_labelled_and_gradable(sandboxes, docker_engine, tmp_path):
    api = docker_engine.api
    before = everything(api)
    first, second = (sandboxes.new(files=FILES, task={"memory_mb": 128, "cpus": 1}) for _ in range(2))
    await first.build_image()
    images = set(api.images(quiet=True))
    await asyncio.gather(first.start(force_build=False), second.start(force_build=False))
    assert set(api.images(quiet=True)) == images
    assert len(everything(api) - before) == len(docker_engine.leftovers(f"{RUN_LABEL}={sandboxes.owner.run}"))
    assert api.inspect_container(first.container_id)["HostConfig"]["Memory"] == 128 << 20
    web = api.inspect_container(first._container("web"))["HostConfig"]
    assert (web["Memory"], web["PortBindings"] or {}) == (4096 << 20, {})

    await first.mark()
    await first.exec("echo mine > /shared/note; kill -9 -1")
    assert await output(first, "echo $PRICE; curl -s web/page shop/page") == "$5\nserved\nserved\n"
    assert await output(second, "ls /shared") == ""
    assert (await first.service_exec("cat /shared/note", service="web")).stdout == "mine\n"
    await first.service_download_file("/site/page", tmp_path / "page", service="web")
    assert (tmp_path / "page").read_text() == "served\n"
    async with first.hand_over(shows_processes=False, in_place=False) as handover:
        assert await output(handover.sandbox, "curl -s web/page; cat /shared/note") == "served\nmine\n"
        assert [change.path for change in handover.changes] == ["/shared/note"]

    await first.stop_service("main")
    assert (await first.service_exec("true", service="web")).return_code == 0
    api.kill(second.container_id)
    assert "killed" in await second.wait_lost()
    assert first.loss() is None
    await asyncio.gather(first.stop(delete=True), second.stop(delete=True))
    assert everything(api) == before


async def test_every_service_ends_by_itself_when_the_lease_has(sandboxes, docker_engine, monkeypatch):
    monkeypatch.setattr(belongings, "GRACE_SECONDS", 0)
    services = "services: {other: {image: 'debian:bookworm-slim', command: sleep infinity}}"
    sandbox = sandboxes.new(files={"docker-compose.yaml": services}, seconds=20)  # ten times what a start takes
    await sandbox.start(force_build=False)
    filters = {"label": f"{RUN_LABEL}={sandboxes.owner.run}"}
    assert len(docker_engine.api.containers(all=True, filters=filters)) == 3
    assert await sandbox.wait_lost() == "it expired"
    while docker_engine.api.containers(filters=filters):
        await asyncio.sleep(0.1)
