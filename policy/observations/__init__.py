"""Preprocessing and normalization."""
