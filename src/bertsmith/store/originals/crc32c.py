"""CRC-32C, the checksum of TensorFlow's checkpoints. Python's own `crc32` has another polynomial."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POLYNOMIAL = 0x82F63B78
_LANE_BYTES = 1024
_LANES_AT_ONCE = 4096


def crc32c(data: bytes | bytearray) -> int:
    """A byte at a time would take minutes. So numpy checks many lanes side by side, and their sums are joined."""
    whole = len(data) - len(data) % _LANE_BYTES
    lanes = np.frombuffer(data, "<u4", whole // 4).reshape(-1, _LANE_BYTES // 4)
    state = 0xFFFFFFFF
    a, b, c, d = _effect_of_a_lane_of_zeros()
    for start in range(0, len(lanes), _LANES_AT_ONCE):
        for lane_sum in _checksums(lanes[start : start + _LANES_AT_ONCE]).tolist():
            # The checksum is linear: that of the lane alone, plus what becomes of the state before it.
            state = lane_sum ^ a[state & 255] ^ b[state >> 8 & 255] ^ c[state >> 16 & 255] ^ d[state >> 24]
    table = _table(8).tolist()
    for byte in data[whole:]:
        state = table[(state ^ byte) & 255] ^ (state >> 8)
    return state ^ 0xFFFFFFFF


def _checksums(lanes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Of each row of 32-bit words, starting from zero."""
    table = _table(16)
    states: NDArray[Any] = np.zeros(len(lanes), np.uint32)
    for words in np.ascontiguousarray(lanes.T):
        states ^= words
        states = table.take(states & 0xFFFF) ^ (states >> 16)
        states = table.take(states & 0xFFFF) ^ (states >> 16)
    return states


@cache
def _table(bits: int) -> NDArray[np.uint32]:
    states = np.arange(2**bits, dtype=np.uint32)
    for _ in range(bits):
        states = (states >> 1) ^ ((states & 1) * np.uint32(_POLYNOMIAL))
    return states


@cache
def _effect_of_a_lane_of_zeros() -> list[list[int]]:
    """On each value of each of the state's four bytes."""
    lanes = np.zeros((4 * 256, _LANE_BYTES // 4), np.uint32)
    lanes[:, 0] = [value << shift for shift in (0, 8, 16, 24) for value in range(256)]
    return _checksums(lanes).reshape(4, 256).tolist()
