"""The service that plays envs, for training and for evaluation."""
