# The 135M model learns word problems from the 360M model's probabilities alone, on two CPU cores.
extends: gsm8k-small

trainer:
  teacher:
    model: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
  algorithm: {advantage_estimator: none}
  policy:
    optimizer_config: {lr: 1.0e-5, num_warmup_steps: 2, scheduler: linear}
  epochs: 4

generator:
  n_samples_per_prompt: 6
  sampling_params: {temperature: 1.0}
  eval_sampling_params: {temperature: 1.0}
