"""The rules of Sudoku over many grids at once. An empty cell holds 0."""

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.sudoku.geometry import DIGITS, PEERS, Grids

_PEER_LIST = np.nonzero(PEERS)[1].reshape(len(PEERS), -1)


def unblocked(grids: Grids) -> Bool[np.ndarray, "n 36 6"]:
    """Whether no peer of a cell holds a digit, whatever the cell itself holds."""
    bits = np.left_shift(np.uint8(1), grids.astype(np.uint8))
    seen = np.bitwise_or.reduce(bits[:, _PEER_LIST], axis=-1)
    return (seen[..., None] >> np.array(DIGITS, dtype=np.uint8)) & 1 == 0


def candidates(grids: Grids) -> Bool[np.ndarray, "n 36 6"]:
    """Whether a cell can contain a digit: it is empty, and no peer holds that digit."""
    return unblocked(grids) & (grids == 0)[..., None]


def candidate_bits(grids: Grids) -> Int[np.ndarray, "n 36"]:
    """Return each cell's candidates as a byte, in which bit d is set if it can contain digit d."""
    held = np.left_shift(np.uint8(1), np.ascontiguousarray(grids.T, dtype=np.uint8))
    seen = np.bitwise_or.reduce(held[_PEER_LIST], axis=1)
    return (~seen & np.uint8(0b1111110)).T * (grids == 0)


def blockers(
    grids: Grids, cells: Int[np.ndarray, "n"], digits: Int[np.ndarray, "n"]
) -> Bool[np.ndarray, "n 36"]:
    """The peers of each grid's cell that hold its digit."""
    return PEERS[cells] & (grids == digits[:, None])


def first_repeat(grid: Int[np.ndarray, "36"]) -> tuple[int, int] | None:
    """The first two cells that share a house and a digit."""
    clashes = np.argwhere(PEERS & (grid[:, None] == grid) & (grid > 0))
    return (int(clashes[0, 0]), int(clashes[0, 1])) if len(clashes) else None
