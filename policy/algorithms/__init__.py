"""The built-in algorithms, one to a file, and what some of them have in common."""
