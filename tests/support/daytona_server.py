"""A stand-in for Daytona's API, proxy and object storage, which behaves as its version 0.190 does.

It also runs as a process of its own, and prints the variables that lead the SDK to it:

    python -m tests.support.daytona_server --sandbox-options '{"stand_ins": {"*": "host"}}'
"""

import argparse
import asyncio
import io
import json
import math
import signal
import tarfile
import threading
import uuid
from email.utils import formatdate
from pathlib import Path

from aiohttp import MultipartWriter, web

from tests.support.clouds import FakeCloud, FaultError
from tests.support.daytona_daemon import Daemon, HttpError, InertDaemon

_TIME = "2026-01-01T00:00:00Z"
_STATES = {"starting": "starting", "running": "started", "exited": "stopped"}
_PAGE = 2  # whatever was asked for, so that listings have several pages
_DEFAULT_SIZE = {"cpu": 1, "memory": 1, "disk": 3}
_TIERS = {1: (10, 10, 30), 2: (100, 200, 300), 3: (250, 500, 2000), 4: (500, 1000, 5000)}
_OUTAGES = {  # how the API, and the proxy that depends on it, answer
    "gateway": ((503, "Unavailable"), (502, "")),
    "api": ((503, "Unavailable"), (400, "bad request: failed to get runner info: 503 Service Unavailable")),
    "database": ((401, "Invalid credentials"), (401, "unauthorized: authentication failed: Bearer token is invalid")),
}


class FakeDaytona(FakeCloud):
    def __init__(self, key, port=0):
        super().__init__("daytona")
        self.key, self.port = key, port
        self.snapshots = {}
        self.snapshot_quota = 30
        self.tier = 4
        self.largest = {"cpu": 4, "memory": 8, "disk": 10}
        self.tells_quotas = True
        """Version 0.190 tells them only to a user who has logged in, and not to an API key."""
        self.busy = (429, "ThrottlerException: Too Many Requests")
        self.outage = "api"
        """Which of _OUTAGES a fault of the kind `down` is."""
        self.is_proxy_down = False
        self.only_ephemeral = False
        self.lost_answers = 0
        """So many commands are run, and their caller is told of a failure."""
        self.exit_code_races = 0
        """So many looks at a session's command find its exit code half written."""
        self.reported = {}
        """By a sandbox's id: fields that the API gives in place of the true ones."""
        self.dead_runners = set()
        """Ids of sandboxes whose host is dead. The API goes on calling them started."""
        self._daemons = {}
        self._objects = {}
        self._cached = {}
        self._work = set()

    @property
    def variables(self):
        return {"DAYTONA_API_URL": f"{self.url}/api", "DAYTONA_API_KEY": self.key, "DAYTONA_OTEL_ENABLED": "false"}

    async def open(self):
        box, session = "/toolbox/{box}", "/toolbox/{box}/process/session/{session}"
        routes = [
            ("POST", "/api/sandbox", "create", self._create),
            ("GET", "/api/sandbox", "status", self._list),
            ("GET", "/api/sandbox/{box}", "status", self._get),
            ("DELETE", "/api/sandbox/{box}", "remove", self._delete),
            ("POST", "/api/sandbox/{box}/stop", "remove", self._stop),
            ("GET", "/api/api-keys/current", "status", self._get_key),
            ("GET", "/api/organizations/org", "status", self._get_organization),
            ("GET", "/api/organizations/org/usage", "status", self._get_usage),
            ("GET", "/api/object-storage/push-access", "build", self._push_access),
            ("POST", "/api/snapshots", "build", self._create_snapshot),
            ("GET", "/api/snapshots", "build", self._list_snapshots),
            ("GET", "/api/snapshots/{name}", "build", self._get_snapshot),
            ("DELETE", "/api/snapshots/{name}", "build", self._delete_snapshot),
            ("POST", "/api/snapshots/{name}/activate", "build", self._activate),
            ("POST", f"{box}/process/execute", "exec", self._execute),
            ("POST", f"{box}/process/session", "exec", self._open_session),
            ("GET", session, "exec", self._get_session),
            ("DELETE", session, "exec", self._end_session),
            ("POST", f"{session}/exec", "exec", self._launch),
            ("GET", f"{session}/command/{{command}}", "result", self._get_command),
            ("GET", f"{session}/command/{{command}}/logs", "result", self._logs),
            ("POST", f"{box}/files/bulk-upload", "transfer", self._upload),
            ("POST", f"{box}/files/bulk-download", "transfer", self._download),
            ("GET", f"{box}/user-home-dir", "status", self._get_home),
        ]
        app = web.Application(client_max_size=1 << 32)
        app.add_routes(web.route(method, path, self._handler(*rest)) for method, path, *rest in routes)
        app.router.add_route("*", "/bucket/org/{digest}/context.tar", self._store)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def close(self):
        await self._runner.cleanup()
        await super().close()

    async def end(self, box, state="gone", is_asked_for=False):
        """The API hears of a sandbox that ended itself only when its runner next reports: here, once a request to the
        daemon has failed and the API has been asked again."""
        if state == "exited" and not is_asked_for:
            self.reported[box.id] = {"state": "started", "desiredState": "started", "looks": math.inf}
        await super().end(box, state)
        if daemon := self._daemons.pop(box.id, None):
            daemon.close()

    async def drain(self, sandbox):
        """Its runner is taken out of service, so the API has it stopped."""
        await self.run(self.end(self.boxes[sandbox.sandbox_id], "exited", is_asked_for=True))

    def _handler(self, operation, answer):
        async def checked(request):
            is_proxied = request.path.startswith("/toolbox")
            try:
                if is_proxied and self.is_proxy_down:
                    raise HttpError(502, "")
                await self.receive(operation)
                if request.headers.get("Authorization") != f"Bearer {self.key}":
                    raise HttpError(401, f"Invalid credentials: {request.headers.get('Authorization')}")
                return await answer(request)
            except FaultError as fault:
                down, denied = _OUTAGES[self.outage][is_proxied], (403, "Organization is suspended")
                raise HttpError(*{"busy": self.busy, "down": down, "denied": denied}[fault.kind]) from None

        async def handle(request):
            try:
                result = await checked(request)
            except HttpError as error:
                has_wait = error.status == 429 and self.retry_after is not None
                headers = {"Retry-After": str(self.retry_after)} if has_wait else {}
                return web.json_response(error.body, status=error.status, headers=headers)
            return result if isinstance(result, web.Response) else web.json_response(result)

        return handle

    async def _begin(self, coroutine):
        """Work that goes on after its request is answered. The SDK is slow to look again, so it has a head start."""
        self._work.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._work.discard)
        await asyncio.wait([task], timeout=1)

    def _box(self, request):
        name = request.match_info["box"]
        box = self.boxes.get(name) or next((box for box in self.live if box.name == name), None)
        is_known_to_have_exited = box and box.state == "exited" and box.id not in self.reported
        if not box or box.state == "gone" or (is_known_to_have_exited and box.request["autoDeleteInterval"] == 0):
            raise HttpError(404, f"Sandbox with ID or name {name} not found")
        return box

    def _described(self, box):
        fixed = {"organizationId": "org", "user": "root", "env": {}, "target": "us", "createdAt": _TIME, "gpu": 0}
        return {
            **fixed,
            **_size(box.request),
            **dict.fromkeys(("public", "networkBlockAll", "kvm"), False),
            "id": box.id,
            "name": box.name or box.id,
            "labels": box.labels,
            "autoDeleteInterval": box.request["autoDeleteInterval"],
            "state": _STATES.get(box.state, "destroying"),
            "desiredState": {"exited": "stopped", "gone": "destroyed"}.get(box.state, "started"),
            "toolboxProxyUrl": f"{self.url}/toolbox",
            **self.reported.get(box.id, {}),
        }

    def _check_size(self, body):
        for name, asked in _size(body).items():
            if asked > (most := self.largest[name]):
                raise HttpError(400, f"{name.title()} request {asked} exceeds maximum allowed per sandbox ({most}).")

    def _used(self, name):
        """A stopped sandbox still holds its disk."""
        return sum(_size(box.request)[name] for box in self.live if name == "disk" or box.state != "exited")

    async def _create(self, request):
        body = await request.json()
        if self.only_ephemeral and body["autoDeleteInterval"] != 0:
            raise HttpError(400, "Only ephemeral sandboxes are permitted in this region")
        snapshot = self.snapshots.get(name := body.get("snapshot"))
        if name and (not snapshot or snapshot["state"] != "active"):
            raise HttpError(400, f"Snapshot {name} is {snapshot['state'] if snapshot else 'not found'}")
        self._check_size(body := body | _size(snapshot or body))
        for (resource, asked), total in zip(_size(body).items(), _TIERS[self.tier], strict=True):
            if self._used(resource) + asked > total:
                self.refusals += 1
                raise HttpError(400, f"Total {resource} limit exceeded. Maximum allowed: {total}.\nUpgrade your tier.")
        box = self.reserve(body.get("name"), body["labels"], 60 * body.get("ttlMinutes", math.inf), body)
        await self._begin(self._start(box, snapshot))
        await self.reach("answer")
        return self._described(box)

    async def _start(self, box, snapshot):
        key, failure = json.dumps(box.request.get("buildInfo")), "build_failed"
        try:
            if not snapshot and key not in self._cached:  # two that come together both build
                await self.build(context := self._context(box.request["buildInfo"]))
                self._cached[key] = context
            self.reported[box.id], failure = {"state": "starting"}, "error"
            await self.boot(box, snapshot["context"] if snapshot else self._cached[key])
            self._daemons[box.id] = daemon = self.new_daemon(box)
            await daemon.start()
            del self.reported[box.id]
        except Exception as error:
            self.reported[box.id] = {"state": failure, "errorReason": str(error)}

    def new_daemon(self, box):
        return InertDaemon(box.machine, self.folder) if self.is_inert else Daemon(box.machine, box.request["env"])

    def has_network(self, box):
        return not box.request.get("networkBlockAll")

    async def _get(self, request):
        described = self._described(box := self._box(request))
        if "looks" in (stale := self.reported.get(box.id, {})):
            stale["looks"] -= 1
            if not stale["looks"]:
                del self.reported[box.id]
        return described

    async def _list(self, request):
        wanted, start = json.loads(request.query.get("labels", "{}")), int(request.query.get("cursor", 0))
        found = [self._described(box) for box in self.live if wanted.items() <= box.labels.items()]
        end = start + _PAGE
        return {"items": found[start:end], "nextCursor": str(end) if end < len(found) else None}

    async def _delete(self, request):
        await self.end(box := self._box(request))
        return self._described(box)

    async def _stop(self, request):
        box = self._box(request)
        if box.id in self.dead_runners:
            self.reported[box.id] = {"desiredState": "stopped"}
        else:
            await self.end(box, "exited", is_asked_for=True)
        return self._described(box)

    async def _get_key(self, _):
        return {"name": "key", "value": "dtn_***"} | ({"organizationId": "org"} if self.tells_quotas else {})

    async def _get_organization(self, _):
        largest = {f"max{name.title()}PerSandbox": most for name, most in self.largest.items()}
        return largest | {"id": "org", "defaultRegionId": "us", "sandboxLimitedNetworkEgress": self.tier < 3}

    async def _get_usage(self, _):
        region = {"regionId": "us", "sandboxClass": "container"}
        for name, total in zip(_DEFAULT_SIZE, _TIERS[self.tier], strict=True):
            title = name.title()
            region |= {f"total{title}Quota": total, f"current{title}Usage": self._used(name)}
            region[f"max{title}PerSandbox"] = None
        snapshots = {"totalSnapshotQuota": self.snapshot_quota, "currentSnapshotUsage": self._snapshots_in_use()}
        return snapshots | {"regionUsage": [region]}

    async def _push_access(self, _):
        names = ("accessKey", "secret", "sessionToken", "region")
        return dict.fromkeys(names, "unused") | {"storageUrl": self.url, "bucket": "bucket", "organizationId": "org"}

    async def _store(self, request):
        """As much of S3 as an upload uses."""
        digest, query = request.match_info["digest"], request.query
        headers = {"ETag": '"tag"', "Last-Modified": formatdate(usegmt=True)}
        if request.method == "HEAD":
            return web.Response(status=200 if digest in self._objects else 404, body=b"tar", headers=headers)
        if "uploads" in query:
            (parts := self.new_path()).mkdir()
            return web.Response(text=f"<Result><UploadId>{parts.name}</UploadId></Result>")
        parts = self.folder / query["uploadId"] if "uploadId" in query else self.new_path()
        parts.mkdir(exist_ok=True)
        if request.method == "PUT":
            (parts / query.get("partNumber", "1").zfill(9)).write_bytes(await request.read())
        if "partNumber" not in query:
            self._objects[digest] = parts
        return web.Response(text="<Result><ETag>tag</ETag></Result>", headers=headers)

    def _context(self, build):
        """Only files survive: an empty folder is dropped, and a link becomes an empty file. A Dockerfile among them
        replaces the one that was sent."""
        (context := self.new_path() / "environment").mkdir(parents=True)
        (context / "Dockerfile").write_text(build["dockerfileContent"])
        for digest in build.get("contextHashes") or ():
            data = b"".join(map(Path.read_bytes, sorted(self._objects[digest].iterdir())))
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                for member in (member for member in archive if not member.isdir()):
                    (path := context / tarfile.tar_filter(member.replace(linkname=""), context).name).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    path.write_bytes(archive.extractfile(member).read() if member.isfile() else b"")
                    path.chmod(member.mode)
        return context

    def add_snapshot(self, name, state="active", context=None):
        self.snapshots[name] = {"id": str(uuid.uuid4()), "name": name, "state": state, "context": context}
        return self.snapshots[name]

    def _snapshots_in_use(self):
        return sum(each["state"] in ("building", "active") for each in self.snapshots.values())

    def _snapshot(self, request):
        name = request.match_info["name"]
        if found := [each for each in self.snapshots.values() if name in (each["id"], each["name"])]:
            return found[0]
        raise HttpError(404, f"Snapshot {name} not found")

    def _described_snapshot(self, snapshot):
        fixed = {"general": False, "cpu": 1, "gpu": 0, "mem": 1, "disk": 3, "createdAt": _TIME, "updatedAt": _TIME}
        return fixed | {key: value for key, value in snapshot.items() if key != "context"}

    def _check_snapshot_quota(self):
        if self._snapshots_in_use() >= self.snapshot_quota:
            raise HttpError(400, f"Snapshot quota exceeded. Maximum allowed: {self.snapshot_quota}")

    async def _create_snapshot(self, request):
        self._check_size(body := await request.json())
        if body["name"] in self.snapshots:
            raise HttpError(409, f'Snapshot with name "{body["name"]}" already exists for this organization')
        self._check_snapshot_quota()
        snapshot = self.add_snapshot(body["name"], "building", self._context(body["buildInfo"]))
        snapshot.update(_size(body))

        async def build():
            await self.reach("building")
            try:
                await self.build(snapshot["context"])
                snapshot["state"] = "active"
            except Exception as error:
                snapshot.update(state="build_failed", errorReason=str(error))

        await self._begin(build())
        return self._described_snapshot(snapshot)

    async def _get_snapshot(self, request):
        return self._described_snapshot(self._snapshot(request))

    async def _list_snapshots(self, request):
        page, found = int(request.query["page"]), list(map(self._described_snapshot, self.snapshots.values()))
        items = found[(page - 1) * _PAGE : page * _PAGE]
        return {"items": items, "total": len(found), "page": page, "totalPages": math.ceil(len(found) / _PAGE)}

    async def _delete_snapshot(self, request):
        del self.snapshots[self._snapshot(request)["name"]]
        return web.Response()

    async def _activate(self, request):
        self._check_snapshot_quota()
        self._snapshot(request)["state"] = "active"
        return await self._get_snapshot(request)

    def _daemon(self, request):
        """The proxy cannot say why it got no answer, and to it a deleted sandbox is one that the key may not use."""
        box = self.boxes.get(request.match_info["box"])
        if not box or box.state == "gone":
            raise HttpError(401, "unauthorized: authentication failed: Bearer token is invalid")
        if box.is_mute or box.id in self.dead_runners:
            raise HttpError(502, "")
        if box.state != "running":
            if "looks" in (stale := self.reported.get(box.id, {})):
                stale["looks"] = min(stale["looks"], 3)
            raise HttpError(400, "bad request: no IP address found. Is the Sandbox started?")
        return self._daemons[box.id]

    async def _get_home(self, request):
        self._daemon(request)
        return {"dir": "/root"}

    async def _execute(self, request):
        daemon, body = self._daemon(request), await request.json()
        result = await daemon.execute(body["command"], body.get("cwd"), body.get("timeout"))
        await self.receive("result")
        self._daemon(request)
        if self.lost_answers:
            self.lost_answers -= 1
            raise FaultError("down")
        return result

    async def _open_session(self, request):
        await self._daemon(request).open_session((await request.json())["sessionId"])
        return web.Response(status=201)

    async def _get_session(self, request):
        commands = self._daemon(request).commands(session := request.match_info["session"])
        return {"sessionId": session, "commands": [{"id": name, "command": ""} for name in commands]}

    async def _end_session(self, request):
        await self._daemon(request).end_session(request.match_info["session"])
        return web.Response(status=204)

    async def _launch(self, request):
        body = await request.json()
        assert body["runAsync"]
        name = await self._daemon(request).launch(request.match_info["session"], body["command"])
        return web.json_response({"cmdId": name}, status=202)

    async def _get_command(self, request):
        name = request.match_info["command"]
        code = await self._daemon(request).exit_code(request.match_info["session"], name)
        if code is not None and self.exit_code_races:
            self.exit_code_races -= 1
            raise HttpError(500, 'failed to convert exit code to int: strconv.Atoi: parsing "": invalid syntax')
        return {"id": name, "command": ""} | ({} if code is None else {"exitCode": code})

    async def _logs(self, request):
        logs = await self._daemon(request).logs(request.match_info["session"], request.match_info["command"])
        return logs | {"output": logs["stdout"] + logs["stderr"]}

    async def _upload(self, request):
        daemon, form = self._daemon(request), await request.post()
        with form["files[0].file"].file as file:
            await daemon.write(form["files[0].path"], file.read())
        return web.Response()

    async def _download(self, request):
        daemon, (path,), parts = self._daemon(request), (await request.json())["paths"], MultipartWriter("form-data")
        try:
            name, part = "file", parts.append(await daemon.read(path))
        except HttpError as error:
            if error.status != 404:
                raise
            name, part = "error", parts.append_json(error.body | {"code": "FILE_NOT_FOUND"})
        part.set_content_disposition("form-data", quote_fields=False, name=name, filename=path)
        return web.Response(body=parts)


def _size(body):
    return {name: body.get(name) or default for name, default in _DEFAULT_SIZE.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--sandbox-options", type=json.loads, default={}, help="the local sandbox's options, as JSON")
    parser.add_argument("--tier", type=int, choices=_TIERS, default=4)
    parser.add_argument("--snapshots", type=int, default=30, help="the quota of snapshots")
    parser.add_argument("--sandboxes", type=int, default=math.inf, help="beyond so many at once, answer 429")
    parser.add_argument("--largest", type=int, nargs=3, metavar=("CPUS", "MEMORY_GB", "DISK_GB"), help="of a sandbox")
    options = parser.parse_args()
    cloud = FakeDaytona("dtn_stand_in", options.port)
    cloud.sandbox_options, cloud.tier = options.sandbox_options, options.tier
    cloud.snapshot_quota, cloud.quota = options.snapshots, options.sandboxes
    cloud.largest.update(zip(_DEFAULT_SIZE, options.largest or (), strict=False))
    ended = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: ended.set())
    with cloud.serving():
        print("export", *(f"{name}={value}" for name, value in cloud.variables.items()), flush=True)
        ended.wait()


if __name__ == "__main__":
    main()
