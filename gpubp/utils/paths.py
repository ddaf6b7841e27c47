"""Conversion of user-supplied file names to paths."""

import os
from pathlib import Path

type PathLike = str | os.PathLike[str]


def as_path(name: PathLike) -> Path:
    """Return the path with a leading ~ expanded, which a shell does not do in --out=~/model.

    Call it once, where a file name enters the package.
    """
    # Path.expanduser would raise for a name such as ~draft.csv, which names no user.
    return Path(os.path.expanduser(name))  # noqa: PTH111
