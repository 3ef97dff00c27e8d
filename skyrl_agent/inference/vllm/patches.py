"""Repairs faults in how vLLM reloads weights and LoRA adapters.

`serve.py` runs this file by path in each of a server's processes, so it imports nothing of ours. A module is patched as
it is imported, which costs nothing where a model does not need it.
"""

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def repack_experts(module: Any) -> None:
    """On a CPU, vLLM puts experts into its kernel's layout only when it first loads them."""
    method_class = module.UnquantizedFusedMoEMethod
    setup_kernel = method_class._setup_kernel

    def setup_and_repack(self: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        experts = self.moe_kernel and self.moe_kernel.fused_experts  # there is none before the first load
        setup_kernel(self, layer, *arguments, **options)
        if type(experts).__module__.endswith(".cpu_moe"):
            experts.process_weights_after_loading(layer)

    method_class._setup_kernel = setup_and_repack


def reload_sinks(module: Any) -> None:
    """The CPU build, at 0.32, copies gpt-oss's sinks past the loader that a reload listens to, so they are lost."""
    if hasattr(module, "make_attention_sink"):  # as in 0.35
        return
    load_weights = module.GptOssModel.load_weights

    def load_with_sinks(self: Any, weights: Iterable[tuple[str, Any]]) -> Any:
        parameters, rank = dict(self.named_parameters()), module.get_tensor_model_parallel_rank()

        def passed_on() -> Iterable[tuple[str, Any]]:
            for name, tensor in weights:
                sinks: Any = parameters.get(name) if name.endswith(".sinks") else None
                if hasattr(sinks, "weight_loader"):  # only during a reload
                    sinks.weight_loader(sinks, tensor.split(sinks.shape[0])[rank])
                yield name, tensor

        return load_weights(self, passed_on())

    module.GptOssModel.load_weights = load_with_sinks


def load_adapter_once(module: Any) -> None:
    """The CPU build, at 0.32, reads an adapter that was replaced in place from its files again in every pass."""
    load = module.OpenAIServingModels.load_lora_adapter

    async def load_once(self: Any, *arguments: Any, **options: Any) -> Any:
        answer = await load(self, *arguments, **options)
        for adapter in self.lora_requests.values():
            adapter.load_inplace = False  # as in 0.35
        return answer

    module.OpenAIServingModels.load_lora_adapter = load_once


PATCHES: dict[str, Callable[[Any], None]] = {
    "vllm.entrypoints.openai.models.serving": load_adapter_once,
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method": repack_experts,
    "vllm.model_executor.models.gpt_oss": reload_sinks,
}


class PatchingFinder:
    """Finds the modules in `PATCHES` as Python would, and patches each once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_patch(module: Any) -> None:
            run(module)
            PATCHES[name](module)

        loader.exec_module = run_and_patch
        return spec


def install() -> None:
    sys.meta_path.insert(0, PatchingFinder())
