"""Runs the GPU tests and benchmarks one after another, each with a time limit, and writes a table of the results."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_GRACE_SECONDS = 20


@dataclass(frozen=True)
class Check:
    name: str
    arguments: str
    """Python's. `{scratch}` is a folder that is removed afterwards."""
    seconds: float
    needs: tuple[str, ...] = ()
    """Packages without which it is not run."""
    lines: int = 1
    """How many of the output's last lines are its result."""


_PYTEST = "-m pytest -q -rfE -m gpu"
_VLLM = "generator.inference_engine"
# The limits of those that need no vLLM add up to under 10 minutes.
CHECKS = (
    Check("the trainer and the embedded engine", f"{_PYTEST} -n 4 tests/training tests/inference/embedded", 210),
    Check("one rank of eight at 8B", "-m benchmarks.rank_memory", 200, lines=8),
    Check("the update", "-m benchmarks update-long --device cuda --model qwen3-1.7b --turn 256 --recompute", 90),
    Check(
        "the embedded engine",
        "-m benchmarks engine --device cuda --model qwen3-0.6b --peers transformers --rounds 1",
        90,
    ),
    Check("vLLM: colocation, sleep, and IPC, NCCL and file sync", f"{_PYTEST} tests/inference/vllm", 900, ("vllm",)),
    Check(
        "one step of the quick start, on vLLM and a rollout worker",
        f"-m skyrl_agent train quickstart run_dir={{scratch}}/run trainer.max_steps=1 data.val_data=[] "
        f"{_VLLM}.backend=vllm {_VLLM}.gpu_memory_utilization=0.3 generator.num_rollout_workers=1",
        600,
        ("vllm", "ray", "harbor"),
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="the folder for the table and logs")
    output = parser.parse_args().output
    import torch

    if not torch.cuda.is_available():  # every GPU test would skip, which looks like a pass
        sys.exit(f"error: torch {torch.__version__} finds no GPU. Check nvidia-smi, and that torch is a CUDA build.")
    sys.exit(not run_checks(CHECKS, output, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"))


def run_checks(checks: Sequence[Check], output: Path, title: str) -> bool:
    """Write `results.md` and a log for each check into `output`, and return whether none failed."""
    output.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (output / "results.md").open("w") as table:

        def write(text: str) -> None:
            for file in (table, sys.stdout):
                print(text, file=file, flush=True)

        write(f"# {title}\n\n| | check | outcome | seconds | result |\n|---|---|---|---|---|")
        for number, check in enumerate(checks, 1):
            started, log = time.monotonic(), output / f"{number}.log"
            if missing := [name for name in check.needs if not find_spec(name)]:
                outcome, result = "not run", f"needs {', '.join(missing)}"
            else:
                outcome = _run(check, log)
                result = "<br>".join(log.read_text(errors="replace").strip().splitlines()[-check.lines :])
            outcomes.append(outcome)
            cells = (number, check.name, outcome, round(time.monotonic() - started), result.replace("|", "\\|"))
            write(f"| {' | '.join(map(str, cells))} |")
    return set(outcomes) <= {"passed", "not run"}


def _run(check: Check, log: Path) -> str:
    with log.open("w") as file, tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *(word.format(scratch=scratch) for word in shlex.split(check.arguments))]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True)
        try:
            return "failed" if process.wait(check.seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            # What it leaves would hold the GPU's memory during the next check.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


if __name__ == "__main__":
    main()
