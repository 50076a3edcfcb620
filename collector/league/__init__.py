"""Games of two sides: who plays which side of each env, and the opponents that are not the policy itself."""
