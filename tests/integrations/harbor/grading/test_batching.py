"""The tests' files and logs pass unharmed through the one command that carries them."""

import asyncio
import os
import subprocess

import pytest
from harbor.environments.base import ExecResult

from skyrl_agent.integrations.harbor.grading.batching import BatchedSandbox, Batching


def batched(moved_to, sandbox=None):
    return BatchedSandbox(sandbox, Batching(is_root=True, is_inline=True, moved_to=moved_to), [], clears_logs=False)


@pytest.mark.parametrize(
    "text",
    [
        "pytest §/tests/test_a.py --log=§/logs/verifier/a >§/logs/verifier/b; cd §/tests",
        'cat "§/tests/a" ${DIR:-§/tests}; PYTHONPATH=$PYTHONPATH:§/tests',
        "open(f'§/tests/{name}'); Path(\"§/logs/verifier\"); ['§/tests/a']",
        "curl -d @§/tests/a -F f=@§/tests/b file://§/tests/c; cc -I§/tests; PYTHONPATH=/app:§/tests",
        r'python3 -c "open(\"§/logs/verifier/reward.txt\")"',
        "import helper from '@/tests/helper'",
        'cp a "$repo"/tests/ ${repo}/tests ./tests /app/tests $(pwd)/tests /tests2 /tests.txt',
        "root + '/tests'; http://localhost/tests; */tests/*",
    ],
)
def test_only_the_graders_own_folders_are_moved(text):
    assert batched("/.m")._moved(text.replace("§", "").encode()).decode() == text.replace("§", "/.m")


def test_files_arrive_with_their_bytes_and_modes(tmp_path):
    files = {"-a b'é": bytes(range(256)), "deep/er/run.sh": b"-%s \\n $HOME\n\n", "empty": b""}
    for name, data in files.items():
        (path := tmp_path / "from" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        path.chmod(0o750 if name.endswith("sh") else 0o600)
    subprocess.run(["bash", "-c", batched("")._as_script(tmp_path / "from", f"{tmp_path}/to")], check=True)
    for name, data in files.items():
        source, copy = tmp_path / "from" / name, tmp_path / "to" / name
        assert (copy.read_bytes(), copy.stat().st_mode) == (data, source.stat().st_mode)


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("a"), lambda path: path.write_bytes(os.urandom(20_000))])
def test_links_and_large_files_are_left_to_the_sandbox(tmp_path, make):
    make(tmp_path / "file")
    assert batched("")._as_script(tmp_path, "/tests") is None


def test_the_reward_that_the_shell_read_replaces_a_downloaded_one(tmp_path):
    class Sandbox:
        async def exec(self, *_, **__):
            printed = ["name", "reward.txt", "text", "0\n", "name", "../out", "text", "", "other", "plot.png", "end"]
            return ExecResult(stdout="\0".join([*printed, "", ""]), return_code=0)

        async def download_dir(self, source_dir, target_dir):
            for name in ("reward.txt", "reward.json", "plot.png"):
                (target_dir / name).write_text("1")

    (logs := tmp_path / "logs").mkdir()
    sandbox = batched("", Sandbox())
    asyncio.run(sandbox.exec("true"))
    asyncio.run(sandbox.download_dir("/logs/verifier", logs))
    found = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {"reward.txt": "0\n", "plot.png": "1"}
