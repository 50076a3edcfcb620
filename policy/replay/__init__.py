"""Experience replay, and the settings and pacing of the algorithms that use it."""
