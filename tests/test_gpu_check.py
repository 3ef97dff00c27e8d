import shlex

from benchmarks.gpu_check import CHECKS, Check, run_checks
from skyrl_agent.config import load_config


def test_the_table_has_every_outcome_and_only_a_failure_fails_the_check(tmp_path):
    good = [Check("a", "-c 'print(1); print(2)'", 60), Check("b", "-c pass", 60, ("absent_package",))]
    bad = [Check("c", """-c 'exit("x | y")'""", 60), Check("d", "-c 'import signal; signal.pause()'", 0.1)]
    assert run_checks(good, tmp_path, "GPU")
    assert not any(run_checks([each], tmp_path, "GPU") for each in bad)
    run_checks(good + bad, tmp_path, "GPU")
    rows = [row[2:-2].split(" | ") for row in (tmp_path / "results.md").read_text().splitlines()[4:]]
    assert [(name, outcome, result) for _, name, outcome, _, result in rows] == [
        ("a", "passed", "2"),
        ("b", "not run", "needs absent_package"),
        ("c", "failed", r"x \| y"),
        ("d", "timed out", ""),
    ]


def test_the_real_step_is_a_valid_run_with_colocated_engines():
    _, _, _, recipe, *overrides = shlex.split(CHECKS[-1].arguments.format(scratch="runs"))
    config = load_config(recipe, overrides)
    assert config.generator.inference_engine.backend == "vllm" and config.trainer.placement.colocate_all
