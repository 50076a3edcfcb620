"""Derives every random stream of a run from its one seed."""

import hashlib


def derive_seed(*parts: int | str, bits: int = 31) -> int:
    """Return a seed that depends on each part and on nothing else. 31 bits fit any simulator's seed."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> (64 - bits)


def evaluation_seeds(run_seed: int, episodes: int) -> list[int]:
    """Return the evaluation seeds, which are the same throughout a run so that scores compare."""
    first = derive_seed(run_seed, "evaluation", bits=30)
    return list(range(first, first + episodes))
