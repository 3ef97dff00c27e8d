import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from skyrl_agent.training.backends.pytorch.worker import export_checkpoint
from tests.support.episodes import episode, group, linear_tree
from tests.support.lora import bf16_model
from tests.support.models import tiny_model
from tests.support.training import LocalTrainer, configured


def flat(weights):
    return torch.cat([tensor.detach().flatten().float() for _, tensor in weights])


def exported(folder, dtype, **keys):
    """The weights before and after an update that is far smaller than the type's steps, and the model as exported."""
    trainer = LocalTrainer(tiny_model("qwen3").to(dtype), configured(**keys))
    before = flat(trainer.policy.weights())
    trainer.policy.scale(1 + torch.finfo(dtype).eps / 8)
    asyncio.run(trainer.export(folder))
    return before, flat(trainer.policy.weights()), AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_export_has_the_models_own_type_and_keeps_a_small_update(tmp_path, dtype):
    before, after, model = exported(tmp_path / "a", dtype)
    stored = flat(model.named_parameters())
    assert model.dtype == dtype and torch.equal(after.to(dtype).float(), before), "the nearest values would undo it"
    assert ((stored - before) @ before.sign() / (after - before).abs().sum()).item() == pytest.approx(1, abs=0.15)
    assert torch.allclose(stored, after, rtol=torch.finfo(dtype).eps, atol=1e-7)
    assert torch.equal(flat(exported(tmp_path / "b", dtype)[2].named_parameters()), stored)


def test_a_run_in_bfloat16_exports_the_weights_that_its_engines_had(tmp_path):
    _, after, model = exported(tmp_path, torch.bfloat16, bf16=True)
    assert torch.equal(flat(model.named_parameters()), after.bfloat16().float())


@pytest.mark.parametrize("of_checkpoint", [False, True], ids=["the run's", "for an evaluation"])
async def test_a_merged_export_in_bfloat16_keeps_a_small_update_of_the_adapter(tmp_path, of_checkpoint):
    model, folder = bf16_model(), tmp_path / "export"
    model.save_pretrained(tmp_path / "base")
    config = configured({}, {"lr": 1e-5}, {"rank": 8}, path=str(tmp_path / "base"), bf16=True)
    before, trainer = flat(model.named_parameters()), LocalTrainer(model, config)
    await trainer.update([group(episode(1), episode(0, linear_tree([1, 2], [5, 6])))])
    if of_checkpoint:
        await trainer.save(tmp_path / "checkpoint")
        export_checkpoint(config, tmp_path / "checkpoint", folder, for_bf16=True)
    else:
        await trainer.export(folder)
    after = flat(trainer.policy.weights(merged=True))
    stored = flat(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).named_parameters())
    kept, nearest = (
        ((weights - before) @ (after - before) / (after - before).square().sum()).item()
        for weights in (stored, after.bfloat16().float())
    )
    print(f"\nthe export keeps {kept:.2f} of the update, and the nearest values {nearest:.2f}")
    assert kept == pytest.approx(1, abs=0.15) and nearest < 0.3


def test_an_export_in_float32_is_exact(tmp_path):
    _, after, model = exported(tmp_path, torch.bfloat16, export_dtype="float32")
    assert model.dtype == torch.float32 and torch.equal(flat(model.named_parameters()), after)
