# Qwen2.5-3B-Instruct learns to search Wikipedia, on 8 GPUs. First: skyrl-agent tasks prepare-text searchr1
# BM25 searches the prepared corpus. For Search-R1's own retriever, set environment.skyrl_gym.search.search_url.
data:
  train_data: [~/data/searchR1/train.parquet]
  val_data: [~/data/searchR1/validation.parquet]

environment:
  env_class: search
  skyrl_gym:
    search: {topk: 3}

trainer:
  policy:
    model: {path: Qwen/Qwen2.5-3B-Instruct}
    optimizer_config: {lr: 1.0e-6, max_grad_norm: 0.5, num_warmup_steps: 94}
  algorithm:
    max_seq_len: 4596
    use_kl_loss: true
    off_policy_correction: {tis_ratio_type: token}
  placement: {policy_num_gpus_per_node: 8, colocate_all: true, allow_cpu: false}
  train_batch_size: 512
  policy_mini_batch_size: 256
  max_tokens_per_microbatch: 16384
  epochs: 1
  eval_before_train: false
  eval_interval: 50
  ckpt_interval: 20
  max_ckpts_to_keep: 5

generator:
  inference_engine: {backend: vllm, num_engines: 4, tensor_parallel_size: 2, gpu_memory_utilization: 0.5}
  n_samples_per_prompt: 5
  # Three to search, and one for the answer.
  max_turns: 4
  sampling_params: {temperature: 1.0, max_generate_length: 500}
  rate_limit: {max_concurrency: 1024}
