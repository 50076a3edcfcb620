"""`env.manager="vector"`: one batched env steps all of a collector's rows in a call."""
