"""What learners and collectors share: their side of the protocol, and their access to the run's files."""
