#!/usr/bin/env bash
# Trains a recipe on every node of a Slurm job. From a checkout that all nodes see, with its packages installed:
#   sbatch examples/slurm.sbatch codecontest run_dir=runs/slurm generator.inference_engine.num_engines=8
# Submit the same line again to resume. A job that is requeued resumes by itself.
#SBATCH --job-name=skyrl-agent
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
# Ten minutes before the limit, the run saves a checkpoint and removes its sandboxes.
#SBATCH --signal=B:TERM@600
set -euo pipefail

export PATH=$PWD/.venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# This script runs on the first node, and Slurm ends these steps with it.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes[0]}:6379
on() { srun --nodes=1 --ntasks=1 --nodelist="$1" "${@:2}" & }
on "${nodes[0]}" ray start --block --head --port=6379 --include-dashboard=false
for node in "${nodes[@]:1}"; do
  on "$node" ray start --block --address="$address"
done

timeout 600 python - "$address" "${#nodes[@]}" << 'END'
import contextlib, sys, time, ray
while not ray.is_initialized() or sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
    with contextlib.suppress(ConnectionError, RuntimeError):  # the head may still be starting
        ray.init(sys.argv[1], ignore_reinit_error=True, logging_level="ERROR")
END

exec skyrl-agent train "$1" trainer.placement.ray_address="$address" \
  trainer.placement.policy_num_nodes="${#nodes[@]}" "${@:2}"
