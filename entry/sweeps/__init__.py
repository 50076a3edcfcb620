"""`muster sweep`: Optuna picks the values and prunes, and each trial is an ordinary run."""
