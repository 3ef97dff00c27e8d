# The 135M model learns Terminus-2's form of reply from the bundled solutions. See scripts/run_pipeline.sh.
extends: terminus

data:
  train_data: [runs/terminus-solutions]

trainer:
  policy:
    model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
    optimizer_config: {lr: 1.0e-4}
  epochs: 2
  eval_before_train: true
