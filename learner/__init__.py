"""The service that runs learn tasks and keeps checkpoints."""
