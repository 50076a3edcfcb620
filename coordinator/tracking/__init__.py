"""Sends a run's config, metric rows and summary to Weights & Biases and MLflow."""
