"""The service that workers dial: who is here, the journal, the metrics and the run folder."""
