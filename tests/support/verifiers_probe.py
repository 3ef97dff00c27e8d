"""A verifiers environment with a task of each shape, and of each way to break. It runs beside verifiers."""

import asyncio
import os
import subprocess
import urllib.request
from pathlib import Path

import verifiers.v1 as vf
from openai import AsyncOpenAI, OpenAIError
from verifiers.v1.judges.reference import ReferenceJudge, ReferenceJudgeConfig
from verifiers.v1.runtimes.docker import DockerRuntime

__all__ = ["ProbeEnv", "ProbeTaskset"]


class ProbeData(vf.TaskData):
    kind: str
    folder: str = ""
    url: str = ""
    answer: str = "42"


class ProbeTask(vf.Task[ProbeData]):
    async def setup(self, trace, runtime):
        if self.data.kind == "broken-runtime":
            await runtime.run(["/no/such/program"], {})
        if self.data.kind == "long-command":
            await runtime.run(["sh", "-c", f"cd {self.data.folder}; echo $$ > part; mv part pids; exec sleep 600"], {})
        if self.data.kind == "container":
            await DockerRuntime(vf.DockerConfig()).start()

    @vf.reward(weight=0.75)
    async def right(self, trace):
        match self.data.kind:
            case "broken-rubric":
                raise ZeroDivisionError("the rubric has a bug")
            case "slow-rubric":
                await asyncio.sleep(60)
            case "default-judge":
                await vf.Judge().complete("Is it right?")
            case "judged":
                return await ReferenceJudge(ReferenceJudgeConfig(base_url=self.data.url)).score(self.data, trace)
        return float("42" in trace.last_reply)

    @vf.reward(weight=0.25)
    async def boxed(self, trace):
        return float("\\boxed{" in trace.last_reply)


class Total(vf.State):
    value: int = 0


class Counter(vf.Toolset[vf.ToolsetConfig, Total]):
    TOOL_PREFIX = "counter"
    calls = 0

    async def setup_task(self, task):
        self.folder, self.url = task.folder, task.url

    @vf.tool
    def add(self, amount: int) -> str:
        """Adds to the total."""
        Counter.calls += 1
        self.state.value += amount
        return f"total {self.state.value} after {Counter.calls} calls"

    @vf.tool
    def look_up(self, word: str, url: str = "") -> str:
        """Asks a service."""
        return urllib.request.urlopen(f"{url or self.url}/{word}").read().decode()

    @vf.tool
    async def hang(self) -> str:
        """Never returns."""
        child = subprocess.Popen(["sleep", "600"])
        Path(self.folder, "pids.part").write_text(f"{os.getpid()} {child.pid}")
        Path(self.folder, "pids.part").rename(Path(self.folder, "pids"))
        await asyncio.Future()

    @vf.tool
    def crash(self) -> str:
        """Ends the server."""
        os._exit(1)


class Notes(vf.Toolset[vf.SharedToolsetConfig, Total]):
    TOOL_PREFIX = "notes"

    @vf.tool
    def read(self) -> str:
        """Reads the total."""
        return f"noted {self.state.value}"


class ToolTask(vf.Task[ProbeData, Total]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.ToolsetConfig())]

    @vf.intercept
    def no_thirteen(self, request: vf.Request):
        *_, last = request.messages
        if last.role == "tool" and '"amount": 13' in request.messages[-2].model_dump_json().replace("\\", ""):
            last.content = "denied"
            return request
        return None

    @vf.reward
    async def reached(self, trace):
        return float(trace.state.value == 42)


class RemoteToolTask(vf.Task[ProbeData]):
    def toolsets(self, config):
        return [Counter(vf.ToolsetConfig(url=self.data.url))]

    @vf.reward
    async def nothing(self, trace):
        return 0.0


class StreamingHarness(vf.Harness[vf.HarnessConfig]):
    """Streams, as verifiers' own harnesses do, and swallows errors."""

    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, max_retries=0) as client:
            messages = [{"role": "user", "content": data.prompt}]
            try:
                [_ async for _ in await client.chat.completions.create(model="m", messages=messages, stream=True)]
            except OpenAIError as error:
                return vf.ProgramResult(0, "", str(error))
        return vf.ProgramResult(0, "", "")


class ProbeConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()
    user: vf.AgentConfig = vf.AgentConfig(
        client=vf.EvalClientConfig(base_url="http://127.0.0.1:9/v1", api_key_var="AUTHORS_API_KEY")
    )
    stranger: vf.AgentConfig = vf.AgentConfig()


class ProbeEnv(vf.Env[ProbeConfig]):
    async def setup(self, agents):
        agents.user.trainable = agents.stranger.trainable = False

    async def run(self, task, agents):
        match task.data.kind:
            case "guess":
                async with agents.agent.interaction(task) as game:
                    segment = await game.turn()
                    while not segment.terminated and "42" not in segment.last_reply:
                        segment = await game.turn("Higher.")
            case "script":
                async with agents.agent.interaction(task) as game:
                    for message in (None, "Go on.", "Go on.", "Go on."):
                        await game.turn(message)
            case "tools":
                await agents.agent.run(ToolTask(task.data), tools=self._shared_tools)
            case "remote-tools":
                await agents.agent.run(RemoteToolTask(task.data), tools={})
            case "user" | "stranger":
                asked = await getattr(agents, task.data.kind).run(vf.Task(vf.TaskData(prompt="Ask something.")))
                await agents.agent.run(task.with_data(prompt=asked.last_reply), tools={})
            case "streaming":
                agents.agent.harness = StreamingHarness(vf.HarnessConfig())
                await agents.agent.run(task, tools={})
            case _:
                await agents.agent.run(task, tools={})


class ProbeTaskset(vf.Taskset[ProbeTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Notes(vf.SharedToolsetConfig())]

    def load(self):
        return [ProbeTask(ProbeData(prompt=f"Question {n}", kind="answer"), self.config.task) for n in range(20)]


if __name__ == "__main__":
    (Counter if os.environ["VF_STATE_URL"] else Notes).run()
