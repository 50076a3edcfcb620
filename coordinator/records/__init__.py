"""The coordinator's files: the journal, the metrics and the exchange, and resuming from them."""
