"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _can_draw(is_requested: bool) -> bool:
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return False
    return sys.stderr.isatty() or (is_requested and "ipykernel" in sys.modules)


@contextmanager
def open_progress_bar(
    total: int, unit: str, verbose: bool | None, initial: int = 0
) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances a progress bar by one and sets its suffix text.

    The bar is drawn on a terminal unless `verbose` is False, and in a notebook if it is True.
    """
    if verbose is False or not _can_draw(is_requested=bool(verbose)):
        yield lambda text: None
        return
    from tqdm import tqdm

    with tqdm(desc="training", total=total, initial=initial, unit=unit, leave=False) as bar:

        def advance(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        yield advance
