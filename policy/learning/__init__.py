"""What a learn mode is made of: the batch, the RL maths and the optimizer."""
