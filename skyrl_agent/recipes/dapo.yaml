# Qwen3-4B-Base learns competition maths on 2 nodes of 8 GPUs. First: skyrl-agent tasks prepare-text dapo
data:
  train_data: [~/data/dapo/train.parquet]
  val_data: [~/data/dapo/validation.parquet]

environment: {env_class: aime}

trainer:
  policy:
    model: {path: Qwen/Qwen3-4B-Base}
    optimizer_config: {lr: 1.0e-6, weight_decay: 0.1, num_warmup_steps: 160}
    fsdp_config: {fsdp_size: 8}
  algorithm:
    max_seq_len: 10240
    policy_loss_type: dual_clip
    clip_ratio_c: 10.0
    eps_clip_low: 0.2
    eps_clip_high: 0.28
    loss_reduction: token_mean
    use_kl_loss: false
    dynamic_sampling: {type: filter, max_sample_batches: 30}
    overlong_buffer_len: 4096
    overlong_buffer_penalty_factor: 1.0
  placement: {policy_num_nodes: 2, policy_num_gpus_per_node: 8, colocate_all: true, allow_cpu: false}
  train_batch_size: 512
  policy_mini_batch_size: 32
  max_tokens_per_microbatch: 32768
  epochs: 20
  eval_interval: 5
  ckpt_interval: 10
  max_ckpts_to_keep: 3

generator:
  inference_engine: {backend: vllm, num_engines: 16, tensor_parallel_size: 1}
  n_samples_per_prompt: 16
  eval_n_samples_per_prompt: 32
  max_turns: 1
  sampling_params: {temperature: 1.0, max_generate_length: 8192}
  eval_sampling_params: {temperature: 1.0, top_p: 0.7}
  apply_overlong_filtering: true
  rate_limit: {max_concurrency: 2048}
