"""The commands of `muster`. Each imports what it needs as it runs, so that the quick ones never wait for torch."""
