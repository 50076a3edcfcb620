"""Builds a config's policy, and drives its modes."""
