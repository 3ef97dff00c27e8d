"""Copies a run's `metrics.jsonl` to Weights & Biases, TensorBoard or MLflow, each from a process of its own."""
