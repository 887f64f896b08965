"""Baton's random number streams, so that the reference can be given the same values."""

import math

import numpy as np

MASK = 2**64 - 1
GAMMA = 0x9E3779B97F4A7C15


def _mix_bits(z: int) -> int:
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


class Rng:
    """`Rng` of crates/random."""

    def __init__(self, seed: int, purpose: str, a: int, b: int) -> None:
        self.state = 0
        for word in (seed, *purpose.encode(), a, b):
            self.state = _mix_bits((self.state + GAMMA & MASK) ^ word)

    def next_u64(self) -> int:
        self.state = self.state + GAMMA & MASK
        return _mix_bits(self.state)

    def sample_index(self, limit: int) -> int:
        return self.next_u64() * limit >> 64

    def sample_normal(self) -> float:
        first, second = ((self.next_u64() >> 40) / 2**24 for _ in range(2))
        return math.sqrt(-2 * math.log(1 - first)) * math.cos(math.tau * second)

    def sample_uniform_block(self, count: int) -> np.ndarray:
        """Returns the first `count` values of `fill_uniform`, for a `count` of at most 65536."""
        high, low = map(np.uint32, divmod(self.next_u64(), 2**32))
        x = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9) + low
        x = (x ^ x >> 16) * np.uint32(0x21F0AAAD) ^ high
        x = (x ^ x >> 15) * np.uint32(0x735A2D97)
        return ((x ^ x >> 15) >> 8) / 2**24
