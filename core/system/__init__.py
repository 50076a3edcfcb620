"""Errors, files, logs, processes, seeds and timing."""
