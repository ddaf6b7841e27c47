"""Dataset fingerprints. Checkpoints store them, so the hash is part of the file format."""

from typing import Any

import numpy as np

from gpubp.backends.base import split_range
from gpubp.backends.host import to_numpy
from gpubp.data.dataset import Dataset
from gpubp.data.keys import RowKeys
from gpubp.data.rows import Rows
from gpubp.distributed.communicator import Communicator
from gpubp.utils.arrays import Array

_HASH_BLOCK_VALUES = 1 << 20


def compute_fingerprint(dataset: Dataset, communicator: Communicator) -> list[list[int]]:
    """Return [row count, column count, hash] for X, for y and for any weights."""
    matrices = [dataset.X.stored, dataset.y]
    if dataset.weights is not None:
        # Balanced weights vary with the rank count, but only in digits that float32 drops.
        matrices.append(dataset.weights[:, None].astype(np.float32))
    return [_hash_matrix(matrix, communicator) for matrix in matrices]


def compute_key_fingerprint(keys: RowKeys | None, communicator: Communicator) -> list[list[int]]:
    """Return such an entry for the groups and for the times, if the caller gave them."""
    arrays = keys[:2] if keys else ()
    return [_hash_matrix(key[:, None], communicator) for key in arrays if key is not None]


def _hash_matrix(matrix: Any, communicator: Communicator) -> list[int]:
    """The hash is a sum over indexed rows, so it is independent of the number of MPI ranks."""
    offset, row_count = communicator.locate_rows(matrix.shape[0])
    rows, total = Rows(matrix), 0
    for block in split_range(0, rows.shape[0], max(1, _HASH_BLOCK_VALUES // rows.width)):
        total += int(np.sum(_hash_rows(to_numpy(rows[block]), offset + block.start)))
    return [row_count, rows.width, sum(communicator.allgather(total)) % (1 << 64)]


def _hash_rows(block: Array, offset: int) -> Array:
    """Return a 64-bit hash of each row's bytes and index. The constants only mix bits."""
    words: Array = np.ascontiguousarray(block).view(np.uint8)
    if words.shape[1] % 4 == 0:
        words = words.view(np.uint32)
        words = words ^ (words >> 16)
    # Every factor is odd, hence invertible, so a change to one word always changes the hash.
    factors = np.arange(words.shape[1], dtype=np.uint32) ** 2 * 0x3C6EF372 + 0x9E3779B1
    hashes = np.einsum("ij,j->i", words, factors).astype(np.uint64)
    hashes += np.arange(offset, offset + len(block), dtype=np.uint64) << 32
    hashes *= 0x9E3779B97F4A7C15
    return (hashes ^ (hashes >> 29)) * 0xBF58476D1CE4E5B9
