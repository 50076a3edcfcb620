"""Looks into a user's modules, so that they compute the same in every process."""
