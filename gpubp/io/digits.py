"""The 5,000 digits of exercise 4, rebuilt from their MNIST originals.

MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges, under CC BY-SA 3.0.
"""

from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

_MNIST_SIZE, _OUTPUT_SIZE = 28, 20  # pixels on a side
_BLOCK_IMAGES = 100  # fit in the cache


def _make_resampling_matrix() -> NDArray[np.float64]:
    """Return the 20 x 28 matrix of antialiased cubic (Keys, a = -0.5) resampling, edge-padded."""
    ratio = _MNIST_SIZE / _OUTPUT_SIZE
    centres = (np.arange(_OUTPUT_SIZE) + 0.5) * ratio - 0.5
    taps = np.arange(-3, _MNIST_SIZE + 3)
    x = np.abs(centres[:, None] - taps) / ratio
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = np.where(x <= 1, near, np.where(x < 2, far, 0))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ np.eye(_MNIST_SIZE)[taps.clip(0, _MNIST_SIZE - 1)]


def load_digits() -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return X (5000 x 400, float64; 20 x 20 images in column-major order) and y (0 to 9)."""
    with files(__package__).joinpath("digits.npz").open("rb") as file, np.load(file) as arrays:
        images, y = arrays["images"], arrays["digits"].astype(np.int64)
    R, X = _make_resampling_matrix(), np.empty((len(images), _OUTPUT_SIZE, _OUTPUT_SIZE))
    for start in range(0, len(images), _BLOCK_IMAGES):
        block = slice(start, start + _BLOCK_IMAGES)
        X[block] = (R @ (images[block] / 255) @ R.T).mT
    return X.reshape(len(images), -1), y
