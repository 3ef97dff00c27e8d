"""Turns the config into a server's command line."""

import json
import os
from typing import Any, Literal

from skyrl_agent.inference.config import EngineConfig
from skyrl_agent.locations import expanded

type Transfer = Literal["nccl", "ipc", "files"]

_CPU_KV_CACHE_GB = 2


def server_arguments(
    config: EngineConfig,
    *,
    model_path: str,
    max_seq_len: int,
    dtype: str,
    transfer: Transfer | None,
    sleeps: bool,
    on_gpu: bool,
) -> tuple[str, ...]:
    """`transfer` is None if the weights never change."""
    settings: dict[str, Any] = {
        "model": str(expanded(model_path)) if model_path.startswith("~") else model_path,
        "served_model_name": config.served_model_name,
        "dtype": dtype,
        "max_model_len": max_seq_len,
        "tensor_parallel_size": config.tensor_parallel_size,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": max(config.max_num_batched_tokens, config.max_num_seqs),  # vLLM refuses fewer
        "enable_prefix_caching": True,
        "enforce_eager": config.enforce_eager or not on_gpu,
        "disable_uvicorn_access_log": True,
    }
    if on_gpu:
        settings |= {"gpu_memory_utilization": config.gpu_memory_utilization, "enable_sleep_mode": sleeps}
    else:  # the CPU build crashes when it splits the prompt of a request that has a seed
        settings["enable_chunked_prefill"] = False
        settings["max_num_batched_tokens"] = max(settings["max_num_batched_tokens"], max_seq_len)
    if cache_gb := config.kv_cache_gb or (0 if on_gpu else _CPU_KV_CACHE_GB):
        settings["kv_cache_memory_bytes"] = int(cache_gb * 2**30)
    if transfer in ("nccl", "ipc"):
        settings["weight_transfer_config"] = {"backend": transfer}
    settings |= config.engine_init_kwargs
    return tuple(word for name, value in settings.items() for word in _flag(name, value))


def server_environment(config: EngineConfig, *, transfer: Transfer | None, on_gpu: bool) -> dict[str, str]:
    # A server's processes are all on one node, so the ports that they open for each other stay on its loopback.
    environment = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["VLLM_SERVER_DEV_MODE"] = "1" if transfer else "0"  # the control routes
    if transfer == "ipc":
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # vLLM takes CUDA handles only as a pickle
    if not on_gpu:
        environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or every server pins itself to the same cores
        share = (os.cpu_count() or 1) // (config.num_engines * config.tensor_parallel_size)
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, share))  # or it takes one
        if config.tensor_parallel_size == 1:
            environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # one process fewer has to import vLLM
    return environment


def _flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if value is None:
        return []
    if isinstance(value, bool):
        if value:
            return [f"--{name}"]
        return [] if name.startswith("disable-") else [f"--no-{name}"]  # some of those have no negative form
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(_word, value)]
    return [f"--{name}={_word(value)}"]


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)
