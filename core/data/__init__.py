"""Spaces, the stored formats and the run folder."""
