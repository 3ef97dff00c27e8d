"""Each of these fails once vLLM has changed the code that a patch repairs. test_architectures.py runs the patches."""

from skyrl_agent.inference.vllm.patches import PATCHES, load_adapter_once, reload_sinks, repack_experts
from tests.support.vllm import VLLM_PYTHON


def source_for(patch):
    (module,) = (name for name, each in PATCHES.items() if each is patch)
    (path,) = VLLM_PYTHON.parents[1].glob(f"lib/*/site-packages/{module.replace('.', '/')}.py")
    return path.read_text()


def test_experts_are_still_packed_only_at_the_first_load():
    setup = source_for(repack_experts).partition("def _setup_kernel")[2].partition("    def ")[0]
    always, _, at_first = setup.partition("if not is_weight_update:")
    assert "fused_experts.process_weights_after_loading(layer)" in at_first
    assert "fused_experts.process_weights_after_loading" not in always


def test_sinks_are_still_copied_past_their_loader():
    source = source_for(reload_sinks)
    assert 'elif "sinks" in name' in source and "make_attention_sink" not in source


def test_an_adapter_still_keeps_its_flag_to_be_loaded_again():
    source = source_for(load_adapter_once)
    assert "load_inplace=request.load_inplace" in source and "load_inplace = False" not in source
