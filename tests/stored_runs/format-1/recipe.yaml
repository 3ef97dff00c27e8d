run_dir: run
environment: {env_class: "tests.support.episodes:LetterEnvironment"}
data: {train_data: "train:2", val_data: "val:2"}
trainer:
  policy: {model: {path: ./model}, optimizer_config: {lr: 0.01}}
  algorithm: {max_seq_len: 64, use_kl_loss: false}
  train_batch_size: 2
  epochs: 1
generator:
  n_samples_per_prompt: 6
  eval_n_samples_per_prompt: 3
  sampling_params: {max_generate_length: 2}
  eval_sampling_params: {temperature: 1}
