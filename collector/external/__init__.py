"""Simulators that own their loop, and dial a collector: the protocol, the server, and the episodes that they play."""
