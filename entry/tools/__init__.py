"""What a user does with a config or a trained policy, besides training."""
