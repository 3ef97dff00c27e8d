"""Each architecture on a real server of its own, which takes most of a minute to start."""

import pytest
import torch

from skyrl_agent.inference.vllm.hosts import LocalHost
from skyrl_agent.models.loading import load_config
from tests.support.published import ARCHITECTURES, save_fp8, save_mxfp4, save_published
from tests.support.training import step_on_samples, trainer_for
from tests.support.vllm import PROMPT, cpu_config, engines

pytestmark = pytest.mark.long

# vLLM's kernels take no smaller sizes.
SIZES = {"hidden_size": 64, "head_dim": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 64}
SAVE = {"mxfp4": save_mxfp4, "fp8": save_fp8}


@pytest.mark.parametrize("kind", [*ARCHITECTURES, *SAVE])
async def test_the_sync_is_verified_and_the_server_agrees_with_the_trainer(kind, tmp_path):
    source = tmp_path / "model"
    sizes = SIZES | (LINEAR if kind.startswith(("qwen3_5", "qwen3_next")) else {})
    SAVE[kind](source, **sizes) if kind in SAVE else save_published(source, kind, **sizes)
    trainer = await trainer_for(source, algorithm={"max_seq_len": 256})
    settings = {"model_path": str(source), "model_config": load_config(str(source)), "max_seq_len": 256}
    config = cpu_config(max_num_seqs=4)
    async with engines(tmp_path, [LocalHost()], trainer, config, dtype=torch.float32, **settings) as (engine, sync):
        for _ in range(2):
            gap = (await step_on_samples(trainer, engine, PROMPT))["policy/logprob_gap"]
            print(f"\n{kind}: {gap:.1e}")
            assert gap < 1e-3
            await sync.publish(trainer.version)
    assert not (tmp_path / "dequantized").exists()
