"""Derives every random stream of a run from its one seed."""

import hashlib


def derive_seed(*parts: int | str, bits: int = 31) -> int:
    """A seed that depends on each part, and on nothing else. 31 bits fit any simulator's seed."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> (64 - bits)
