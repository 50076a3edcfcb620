"""Layers, encoders, action distributions and target networks."""
