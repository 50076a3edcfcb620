"""Starts the roles of a run, restarts them, and follows the run to its end."""
