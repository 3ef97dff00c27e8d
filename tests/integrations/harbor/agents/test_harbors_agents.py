"""Harbor's adapters and a user's own: what they send into the sandbox."""

import asyncio
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from harbor.agents.agent_auth_resolution import PROVIDERS
from harbor.agents.base import BaseAgent
from harbor.agents.installed.base import BaseInstalledAgent
from openai import AsyncOpenAI

from skyrl_agent.episode import Outcome
from skyrl_agent.errors import UserError
from skyrl_agent.integrations.harbor.agents.route import PORT
from skyrl_agent.integrations.harbor.environment import HarborEnvironment
from tests.support.episodes import ask
from tests.support.tasks import write_task

AGENT = "harbor_trial_config.agent."
OWN = "the-users-own"
BODY = """-d '{"model": "policy", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi."}]}'"""
# Stands in for a program that cannot be installed here: it shows what it was given, and calls as that would.
PROGRAM = """#!/bin/bash
[ "$1" != --version ] || {{ echo 1.2.3; exit; }}
{{ env; echo "$@"; cat ~/.config/opencode/*.json "$CODEX_HOME"/*.*; }} > /logs/artifacts/given 2> /dev/null
curl -fs {body} "{url}" > /dev/null && echo 42 > /app/answer
"""


class Mine(BaseInstalledAgent):
    @staticmethod
    def name():
        return "mine"

    async def install(self, environment):
        await self.exec_as_root(environment, "touch /installed")

    async def run(self, instruction, environment, context):
        call = f'[ -e /installed ] && curl -fs {BODY} "$OPENAI_BASE_URL/chat/completions" && echo 42 > answer'
        key = os.environ["GROQ_API_KEY"]
        await self.exec_as_agent(environment, f'[[ "{key} $GROQ" != *users* ]] && {call}', env={"GROQ": key})


class OnTheHost(BaseAgent):
    @staticmethod
    def name():
        return "on-the-host"

    def version(self):
        return "1"

    async def setup(self, environment):
        await self.install(environment)

    async def install(self, environment):
        await environment.exec("touch /installed")

    async def run(self, instruction, environment, context):
        answer = await ask(SimpleNamespace(base_url=self.extra_env["OPENAI_BASE_URL"]), instruction)
        await environment.exec("[ -e /installed ] && " + answer.json()["choices"][0]["message"]["content"])


class KeepsDefaults(OnTheHost):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.early = AsyncOpenAI()

    async def run(self, instruction, environment, context):
        async with self.early, AsyncOpenAI() as late:
            for client in (self.early, late):
                assert str(client.base_url) == self.extra_env["OPENAI_BASE_URL"] + "/" and OWN not in client.api_key
            answer = await late.chat.completions.create(model="m", messages=[{"role": "user", "content": instruction}])
        await environment.exec(answer.choices[0].message.content)


class StartsOthers(OnTheHost):
    async def run(self, instruction, environment, context):
        def listed(**options):
            return subprocess.check_output(["env"], text=True, **options)

        seen = [listed(), listed(env=os.environ.copy())]
        seen.append(await asyncio.get_running_loop().run_in_executor(None, listed))
        seen.append(
            (await (await asyncio.create_subprocess_exec("env", stdout=subprocess.PIPE)).communicate())[0].decode()
        )
        (thread := threading.Thread(target=lambda: seen.append(listed()))).start()
        thread.join()
        assert os.system(f"env > {self.logs_dir}/env; exit 3") == 3 << 8
        for text in (*seen, (self.logs_dir / "env").read_text()):
            assert f"OPENAI_BASE_URL={self.extra_env['OPENAI_BASE_URL']}\n" in text
            assert set(re.findall(rf"{OWN}-\w+_(?:API_KEY|TOKEN)\b", text)) <= {f"{OWN}-GROQ_API_KEY"}
        assert f"WANTED={OWN}" in seen[0]
        await super().run(instruction, environment, context)


class TakesNoArguments(Mine):
    def __init__(self):
        pass


@pytest.fixture(autouse=True)
def the_users_own_accounts(monkeypatch):
    for provider in PROVIDERS.values():
        for name in (*provider.api_key_candidate_names, *provider.extra_env_names):
            monkeypatch.setenv(name, f"{OWN}-{name}")
        for name in provider.base_url_candidate_names:
            monkeypatch.setenv(name, f"http://127.0.0.1:9/{OWN}")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", f"{OWN}-login")
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")


@pytest.mark.parametrize(
    ("name", "program", "url"),
    [
        ("claude-code", "claude", "$ANTHROPIC_BASE_URL/v1/messages?beta=true"),
        ("codex", "codex", "$OPENAI_BASE_URL/chat/completions"),
        pytest.param("opencode", "opencode", "$OPENAI_BASE_URL/chat/completions", marks=pytest.mark.long),
    ],
)
async def test_an_agent_in_the_image_is_not_installed_and_gets_the_route_but_no_key(play, name, program, url):
    episode, _ = await play(
        SimpleNamespace(overrides=[f"{AGENT}name={name}", f"{AGENT}env.WANTED=${{CLAUDE_CODE_USE_BEDROCK}}"]),
        ["Hello."],
        toml="[environment]\nnetwork_mode = 'no-network'",
        dockerfile=f"COPY --chmod=755 program /usr/local/bin/{program}",
        more={"environment/program": PROGRAM.format(body=BODY, url=url)},
    )
    assert (episode.outcome, episode.reward, episode.verdict.error) == (Outcome.COMPLETED, 1, None)
    (given,) = [text for path, text in episode.verdict.files.items() if Path(path).name == "given"]
    assert all(text in given for text in (f"http://127.0.0.1:{PORT}", "policy", "WANTED=1"))
    assert not any(text in given for text in (OWN, "REDACTED\n", "BEDROCK")), given


async def test_a_users_own_class_is_installed_and_run_without_the_hosts_key(play):
    episode, _ = await play(SimpleNamespace(overrides=[f"{AGENT}import_path=own_agents:Mine"]), ["Hello."])
    assert (episode.reward, episode.verdict.error) == (1, None)


@pytest.mark.parametrize("name", ["OnTheHost", "KeepsDefaults"])
async def test_a_users_own_class_may_call_from_the_host(play, name):
    episode, _ = await play(SimpleNamespace(overrides=[f"{AGENT}import_path=own_agents:{name}"]), ["echo 42 > answer"])
    assert (episode.reward, episode.verdict.error) == (1, None)
    assert OWN in os.environ["OPENAI_API_KEY"]


def test_a_client_that_an_agents_module_makes_at_its_import_gets_no_key_of_the_hosts(configure, tmp_path, monkeypatch):
    source = "from openai import OpenAI\nfrom own_agents import OnTheHost\nclient = OpenAI()\n"
    (tmp_path / "eager_agent.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    config = configure(f"{AGENT}import_path=eager_agent:OnTheHost")
    assert not HarborEnvironment(config, config.run_path).trials.harness.is_inside
    client = sys.modules["eager_agent"].client
    assert client.base_url.scheme == "no-episode" and OWN not in client.api_key


@pytest.fixture(autouse=True)
def own_agents(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_agents", sys.modules[__name__])


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("name=gemini-cli", "gemini-cli cannot be trained"),
        ("name=oracle", "oracle cannot be trained"),
        ("import_path=no.such:Agent", "agent.import_path: cannot load no.such:Agent"),
        ("import_path=pathlib:Path", "pathlib:Path is not an agent"),
        ("name=terminus-1", "Harbor cannot load terminus-1"),
        ("import_path=Mine", "Mine names no class"),
        ("import_path=own_agents:BaseInstalledAgent", "Define install, name, run"),
        ("import_path=own_agents:TakesNoArguments", "cannot start: TypeError: TakesNoArguments.__init__"),
        ("name=command", "agent.kwargs.command"),
        ("name=codex kwargs.colour=red", "Unknown option 'colour'"),
        ("name=codex model_api_format=anthropic_messages", "Choose openai_responses"),
        ("name=codex model_api_key_name=OPENAI_API_KEY", "model_api_key_name: cannot be set"),
        ("name=codex env.OPENAI_API_KEY=${OPENAI_API_KEY}", "env.OPENAI_API_KEY: cannot be set"),
    ],
)
async def test_an_agent_that_could_never_train_is_refused_with_the_cause(configure, tmp_path, overrides, named):
    with pytest.raises(UserError, match=named):
        config = configure(*(AGENT + each for each in overrides.split()))
        environment = HarborEnvironment(config, config.run_path)
        await environment.prepare(environment.load_tasks([write_task(tmp_path / "task")]))


async def test_what_an_agent_on_the_host_starts_gets_the_episodes_address_and_only_the_keys_it_was_given(play):
    overrides = [f"{AGENT}import_path=own_agents:StartsOthers", f"{AGENT}env.WANTED=${{GROQ_API_KEY}}"]
    episode, _ = await play(SimpleNamespace(overrides=overrides), ["echo 42 > /app/answer"])
    assert (episode.reward, episode.verdict.error) == (1, None)
    own = await asyncio.get_running_loop().run_in_executor(
        None, subprocess.check_output, ["printenv", "OPENAI_API_KEY"]
    )
    assert OWN in own.decode()
