"""Checks that vLLM is installed, and that this machine has what its GPU build needs."""

import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys

from skyrl_agent.inference.config import EngineConfig
from skyrl_agent.system.installation import expanded, how_to_install

logger = logging.getLogger(__name__)

INSTALL = how_to_install("vllm")
_ENGINE = "generator.inference_engine."
_CUDA_VERSION = 13
_SECONDS = 60

_LIST_INSTALLED = """
import importlib.util, os, sysconfig
names = [name for name in ("vllm", "flashinfer", "flashinfer_cubin") if importlib.util.find_spec(name)]
has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
print("installed:", *names, "Python.h" * has_headers)
"""


def installation_problems(config: EngineConfig) -> list[str]:
    """List what would keep the run from starting its servers on this machine."""
    if not config.python and not importlib.util.find_spec("vllm"):
        return [
            f"{_ENGINE}backend: vLLM is not installed. {INSTALL}, "
            f"or name an interpreter that has it in {_ENGINE}python."
        ]
    python = config.python or sys.executable
    try:
        answer = _output(str(expanded(python)), "-P", "-c", _LIST_INSTALLED)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else "it hangs"
        return [f"{_ENGINE}python: cannot run {python}: {cause}. Give the path of an environment's bin/python."]
    _, answered, names = answer.rpartition("installed:")
    installed = set(names.split())
    if not answered:
        return [f"{_ENGINE}python: {python} is not Python 3.11 or newer. Give the path of an environment's bin/python."]
    if config.python and "vllm" not in installed:
        install = f"uv pip install --python {python} 'vllm>=0.35,<0.36'"
        return [f"{_ENGINE}python: vLLM is not installed for {python}. Install it with `{install}`."]
    # Only the GPU build depends on FlashInfer.
    return _gpu_build_problems(python, installed) if "flashinfer" in installed and shutil.which("nvidia-smi") else []


def _gpu_build_problems(python: str, installed: set[str]) -> list[str]:
    problems = []
    try:
        driver = re.search(r"CUDA (?:UMD )?Version *: *((\d+)[\d.]*)", _output("nvidia-smi"))
    except (OSError, subprocess.TimeoutExpired):
        return ["nvidia-smi does not answer, so the GPUs' driver is not working. Restart the node, or take another."]
    if driver and int(driver[2]) < _CUDA_VERSION:
        problems.append(
            f"vLLM needs a driver for CUDA {_CUDA_VERSION}, and this one has CUDA {driver[1]}. "
            "Install NVIDIA's driver 580 or newer."
        )
    # Triton compiles a Python extension for each of its kernels.
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        problems.append("vLLM needs a C compiler, and there is none. Install gcc, or set CC to one.")
    if "Python.h" not in installed:
        problems.append(f"vLLM needs Python.h, and {python} has none. Install its headers, such as python3.12-dev.")
    if "flashinfer_cubin" not in installed:
        logger.warning(
            "vLLM's precompiled kernels are missing, so it compiles them or does without. Run `%s download-kernels`.",
            expanded(python).with_name("vllm"),
        )
    return problems


def _output(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # as a server's is
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    return done.stdout.decode(errors="replace")
