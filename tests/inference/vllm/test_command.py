import pytest
from pydantic import ValidationError

from skyrl_agent.inference.config import EngineConfig
from skyrl_agent.inference.vllm.hosts import server_arguments, server_environment


def arguments(transfer="ipc", sleeps=True, on_gpu=True, **keys):
    config = EngineConfig(backend="vllm", **keys)
    model = {"model_path": "org/model", "max_seq_len": 4096, "dtype": "bfloat16"}
    return server_arguments(config, **model, transfer=transfer, sleeps=sleeps, on_gpu=on_gpu)


def test_the_config_reaches_the_command_line():
    kwargs = {"quantization": "fp8", "enable-log-requests": True, "enable_prefix_caching": False}
    kwargs |= {"disable_log_stats": False, "seed": None}
    words = arguments(tensor_parallel_size=2, gpu_memory_utilization=0.7, engine_init_kwargs=kwargs)
    assert {
        *("--model=org/model", "--dtype=bfloat16", "--max-model-len=4096", "--tensor-parallel-size=2"),
        *("--gpu-memory-utilization=0.7", "--enable-sleep-mode", '--weight-transfer-config={"backend": "ipc"}'),
        *("--quantization=fp8", "--enable-log-requests", "--no-enable-prefix-caching"),
    } <= set(words)
    left_out = ("--enable-prefix", "log-stats", "--seed", "chunked", "kv-cache", "batched-tokens")
    assert not [word for word in words if any(name in word for name in left_out)]


def test_a_given_batch_size_is_raised_to_the_least_that_vllm_takes():
    assert "--max-num-batched-tokens=1000" in arguments(max_num_batched_tokens=1000)
    assert "--max-num-batched-tokens=256" in arguments(max_num_batched_tokens=1)
    assert "--max-num-batched-tokens=4096" in arguments(on_gpu=False, max_num_batched_tokens=1000)


def test_a_list_is_several_words_and_a_mapping_is_json():
    kwargs = {"hf_overrides": {"rope_theta": 5}, "cudagraph_capture_sizes": [1, 2]}
    words = arguments("files", on_gpu=False, engine_init_kwargs=kwargs)
    assert '--hf-overrides={"rope_theta": 5}' in words
    assert words[-3:] == ("--cudagraph-capture-sizes", "1", "2")


def test_a_server_that_only_evaluates_has_no_control_routes():
    assert not [word for word in arguments(None, on_gpu=False) if "transfer" in word]
    assert server_environment(EngineConfig(), transfer=None, on_gpu=False)["VLLM_SERVER_DEV_MODE"] == "0"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"backend": "embedded", "num_engines": 2}, "only vLLM has num_engines"),
        ({"engine_init_kwargs": {"api-key": "x"}}, "api_key cannot be set here"),
        ({"run_engines_locally": False}, "needs remote_urls"),
        ({"remote_urls": ["http://me:secret@127.0.0.1:1"]}, "must not hold credentials"),
        ({"remote_urls": ["127.0.0.1:1", "http://127.0.0.1:1/v1"]}, "names a server twice"),
        ({"remote_urls": ["127.0.0.1:1"], "engine_init_kwargs": {"quantization": "fp8"}}, "cannot apply to remote"),
    ],
)
def test_settings_that_could_not_apply_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        EngineConfig(**{"backend": "vllm"} | keys)
