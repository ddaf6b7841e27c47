"""Import of optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names `purpose` and the `extra` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs gpubp's extra '{extra}' ({str(error).splitlines()[0]}); in a clone, "
            f"run: pip install '.[{extra}]'"
        ) from None
