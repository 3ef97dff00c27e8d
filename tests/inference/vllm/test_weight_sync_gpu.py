"""vLLM's own build, from this environment, on one GPU."""

import dataclasses
import importlib.util
import os
import signal

import pytest
import torch

from skyrl_agent.inference.config import EngineConfig
from skyrl_agent.inference.vllm.hosts import LocalHost
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.vllm import PROMPT, create_trainer, engines, request, take_step

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM and a GPU")]


class Neighbour(LocalHost):
    """NCCL refuses two members on one GPU, unless it takes them to be on different machines."""

    async def start(self, command):
        environment = {**command.environment, "NCCL_HOSTID": "another-machine"}
        return await super().start(dataclasses.replace(command, environment=environment))


async def mean_gap(trainer, completion):
    await trainer.reload()
    expected = torch.tensor((await trainer.logprobs([*PROMPT, *completion.token_ids]))[len(PROMPT) - 1 :])
    return (expected - torch.tensor(completion.logprobs)).abs().mean().item()


@pytest.mark.parametrize(
    ("backend", "colocated", "kwargs"),
    [("ipc", True, {}), ("ipc", True, {"quantization": "fp8_per_tensor"}), ("files", True, {}), ("nccl", False, {})],
    ids=["ipc", "ipc-fp8", "files", "nccl"],
)
async def test_a_server_follows_the_trainer_through_steps_and_a_death(
    tmp_path, monkeypatch, backend, colocated, kwargs
):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "initializer_range": 0.05}
    model = tiny_model("qwen3", tie_word_embeddings=True, **sizes)
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    trainer, host = create_trainer(model.cuda()), Neighbour()
    keys = {"gpu_memory_utilization": 0.3, "enforce_eager": True, "engine_init_kwargs": kwargs}
    config = EngineConfig(backend="vllm", weight_sync_backend=backend, **keys)
    place = {"model_path": str(tmp_path / "model"), "dtype": torch.bfloat16, "colocated": colocated, "on_gpu": True}

    async with engines(tmp_path, [host], trainer, config, **place) as (engine, sync):
        for version in (1, 2):
            earlier = await engine.generate(request(64))
            await sync.before_update()
            await take_step(trainer)
            await sync.publish(version)
            assert next(model.parameters()).is_cuda != colocated
            if version == 2:
                os.kill(host.pid, signal.SIGKILL)
            completion = await engine.generate(request(64))
            assert completion.versions == [version] * 64
            assert await mean_gap(trainer, completion) < await mean_gap(trainer, earlier) / 4
