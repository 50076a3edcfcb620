"""Launchers that have a scheduler place and restart the roles."""
