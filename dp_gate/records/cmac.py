"""AES-CMAC (RFC 4493) of many messages at once: one AES call per block position."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from dp_gate.records.columns import Bytes, Integers, gather

_BLOCK = 16
_Words = NDArray[np.uint64]


def _doubled(block: int) -> int:
    return (block << 1) ^ ((1 << 128 | 0x87) if block >> 127 else 0)


def _table(blocks: list[int]) -> _Words:
    data = b"".join(block.to_bytes(_BLOCK) for block in blocks)
    return np.frombuffer(data, np.uint64).reshape(-1, 2)


class Cmac:
    def __init__(self, key: bytes) -> None:
        # ECB is only the raw block function here; `tags` does CMAC's chaining.
        self._cipher = Cipher(algorithms.AES(key), modes.ECB())
        whole = _doubled(int.from_bytes(self._cipher.encryptor().update(bytes(_BLOCK))))
        padded = _doubled(whole)
        # Both are indexed by the length of a message's last block.
        self._keep = _table([(1 << 128) - (1 << 128 - 8 * n) for n in range(_BLOCK + 1)])
        self._finish = _table([padded ^ (1 << 127 - 8 * n) for n in range(_BLOCK)] + [whole])

    def tags(self, data: Bytes, offsets: Integers) -> _Words:
        """The first 64 bits, read big-endian, of the tag of each ``data[start:end]``."""
        starts, lengths = offsets[:-1], np.diff(offsets)
        width = int(lengths.max())
        if width == lengths.min() and width and width % _BLOCK == 0:
            return self._chain(data.reshape(-1, width), np.array([_BLOCK]))
        data = np.concatenate([data, np.zeros(_BLOCK, np.uint8)])
        full_blocks = np.maximum(lengths - 1, 0) >> 4
        last = lengths - (full_blocks << 4)
        if full_blocks.min() == full_blocks.max():
            return self._chain(gather(data, starts, (int(full_blocks[0]) + 1) * _BLOCK), last)
        tags = np.empty(len(starts), np.uint64)
        for count in np.flatnonzero(np.bincount(full_blocks)).tolist():
            rows = np.flatnonzero(full_blocks == count)
            tags[rows] = self._chain(gather(data, starts[rows], (count + 1) * _BLOCK), last[rows])
        return tags

    def _chain(self, messages: Bytes, last: Integers) -> _Words:
        blocks = messages.view(f"V{_BLOCK}")
        rows, count = blocks.shape
        if len(last) < rows:
            last = np.broadcast_to(last, rows)
        encryptor = self._cipher.encryptor()
        output = np.zeros((rows + 1) * _BLOCK, np.uint8)  # update_into wants a block to spare
        state = output[:-_BLOCK].view(np.uint64).reshape(-1, 2)
        for position in range(count):
            block = blocks[:, position].copy().view(np.uint64).reshape(-1, 2)
            if position == count - 1:
                block &= self._keep.take(last, axis=0)
                block ^= self._finish.take(last, axis=0)
            block ^= state
            encryptor.update_into(block.view(np.uint8).ravel().data, output.data)
        return output[:-_BLOCK].view(">u8")[::2].astype(np.uint64)
