# Terminus-2 with its stock prompt, on two CPU cores. It is the last stage of scripts/run_pipeline.sh.
data:
  train_data: [bundled:shell/train]
  val_data: [bundled:shell/heldout]

trainer:
  policy:
    model: {path: ./runs/terminus-sft}
    optimizer_config: {lr: 3.0e-5}
  algorithm: {max_seq_len: 2048, use_kl_loss: false}
  train_batch_size: 6
  epochs: 3
  eval_before_train: false
  eval_interval: 12
  max_ckpts_to_keep: 1
  gradient_checkpointing: false

generator:
  n_samples_per_prompt: 8
  eval_n_samples_per_prompt: 6
  max_turns: 1
  max_calls: 1
  sampling_params: {temperature: 1.0, max_generate_length: 80}
  eval_sampling_params: {temperature: 1.0}
  rate_limit: {max_concurrency: 48}

harbor_trial_config:
  environment:
    type: local
    kwargs:
      stand_ins: {"debian:bookworm-slim": host}
  agent:
    name: terminus-2
    kwargs: {enable_summarize: false, return_when_idle: true}
