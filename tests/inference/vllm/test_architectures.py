"""Each architecture on a real server of its own, which takes most of a minute to start."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from skyrl_agent.errors import UserError
from skyrl_agent.inference.vllm.hosts import LocalHost
from skyrl_agent.models.loading import load_config
from tests.support.published import ARCHITECTURES, save_fp8, save_mxfp4, save_published
from tests.support.training import step_on_samples, trainer_for
from tests.support.vllm import PROMPT, VLLM_PYTHON, cpu_config, engines

# vLLM's kernels take no smaller sizes.
SIZES = {"hidden_size": 64, "head_dim": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
LINEAR = {
    "initializer_range": 0.08,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 64,
}
SITE = Path(__file__).parents[2] / "support/vllm_site"
SAVE = {"mxfp4": save_mxfp4, "fp8": save_fp8}


@pytest.mark.long
@pytest.mark.parametrize("kind", [*ARCHITECTURES, *SAVE])
async def test_the_sync_is_verified_and_the_server_agrees_with_the_trainer(kind, tmp_path):
    source = tmp_path / "model"
    is_linear = kind.startswith(("qwen3_5", "qwen3_next"))  # vLLM computes linear attention only in bfloat16
    sizes = SIZES | (LINEAR if is_linear else {})
    SAVE[kind](source, **sizes) if kind in SAVE else save_published(source, kind, **sizes)
    trainer = await trainer_for(source, algorithm={"max_seq_len": 256}, bf16=is_linear)
    dtype = torch.bfloat16 if is_linear else torch.float32
    settings = {"model_path": str(source), "model_config": load_config(str(source)), "max_seq_len": 256}
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{SITE}" exec "{VLLM_PYTHON}" "$@"\n')
    python.chmod(0o755)
    config = cpu_config(max_num_seqs=4).model_copy(update={"python": str(python)})
    async with engines(tmp_path, [LocalHost()], trainer, config, dtype=dtype, **settings) as (engine, sync):
        for _ in range(2):
            gap = (await step_on_samples(trainer, engine, PROMPT))["policy/logprob_gap"]
            print(f"\n{kind}: {gap:.1e}")
            assert gap < (0.05 if is_linear else 1e-3)
            await sync.publish(trainer.version)
    assert not (tmp_path / "dequantized").exists()


async def test_linear_attention_in_float32_is_refused_before_a_server_starts(tmp_path):
    with pytest.raises(UserError, match=r"trainer\.bf16: .* Set it to true"):
        async with engines(tmp_path, [LocalHost()], model_config=AutoConfig.for_model("qwen3_next")):
            pass
