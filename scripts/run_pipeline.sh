#!/usr/bin/env bash
# Sets this machine up, then takes the 135M model from solutions through supervised training to GRPO under Terminus-2.
# Arguments are overrides for every stage, but for its folder and its input. Run it again to resume. See docs/sft.md.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
# shellcheck disable=SC2119
set_up
skyrl_agent="$VENV/bin/skyrl-agent"
# A finished evaluation would be played again, into a folder of its own.
if [ ! -s runs/terminus-solutions/metrics.jsonl ]; then
    "$skyrl_agent" eval terminus "$@" --endpoint solutions run_dir=runs/terminus-solutions \
        data.val_data=bundled:shell/train generator.eval_n_samples_per_prompt=1
fi
"$skyrl_agent" sft terminus-sft "$@" run_dir=runs/terminus-sft data.train_data=runs/terminus-solutions
"$skyrl_agent" train terminus "$@" run_dir=runs/terminus trainer.policy.model.path=./runs/terminus-sft
"$skyrl_agent" compare runs/terminus-sft runs/terminus
