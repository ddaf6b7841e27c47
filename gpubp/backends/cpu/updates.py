"""An optimizer's update as one fused loop, generated from its Array API source for Numba.

NumPy makes one pass over the parameters per operation, a dozen for Adam. The loop makes a single
pass with the same operations in the same order, so its results are bit-identical and it can be
enabled at any step. It is enabled once the planned updates amortize importing Numba.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpubp.backends.base import Backend
from gpubp.backends.codegen.ir import Trace, split_arguments
from gpubp.backends.codegen.numba import LoopRenderer
from gpubp.backends.cpu import tape
from gpubp.backends.verification import verify_generated_code
from gpubp.utils.arrays import Function, Namespace

# Importing Numba and loading a cached loop takes about 0.4 s; the loop saves 1 ns per element.
_BREAK_EVEN_ELEMENTS = 4e8
_MIN_VECTOR_SIZE = 1 << 14  # NumPy's passes over a shorter vector stay in the cache


def _run_source(source: str, arguments: tuple[Any, ...]) -> None:
    raise NotImplementedError("_run_source is a Numba overload, callable only from compiled code")


@cache
def _import_numba() -> Any:
    import numba.extending

    def make_implementation(source, arguments):  # type: ignore[no-untyped-def]
        module_globals: dict[str, Any] = {"np": np}
        exec(source.literal_value, module_globals)
        return module_globals["run_loop"]

    options: Any = {"error_model": "numpy"}  # omits the zero check, so that division vectorizes
    numba.extending.overload(_run_source, options, prefer_literal=True)(make_implementation)
    return numba


def _compile_loop(source: str) -> Function:
    """Compile `source` through a closure, since Numba caches only functions defined in a file."""

    def run_loop(arguments: tuple[Any, ...]) -> None:
        _run_source(source, arguments)

    return _import_numba().njit(cache=True, nogil=True)(run_loop)


class _CompiledLoop:
    """The compiled loop of one function for one argument signature."""

    def __init__(self, function: Function, arguments: Sequence[Any]) -> None:
        signature, values = split_arguments(arguments)
        self._trace = Trace(function, signature)
        is_vector = [bool(np.ndim(x)) for x in self._trace.bind_parameters(values)]
        self._first_vector_index = is_vector.index(True)
        self._kernel = _compile_loop(LoopRenderer(self._trace, is_vector).render_source())
        verify_generated_code(self._trace, self, arguments, np.asarray)

    def _run_kernel(self, *arrays: Any) -> None:
        # 0-d arrays become scalars.
        self._kernel(tuple([np.asarray(array)[()] for array in arrays]))

    def __call__(self, *arguments: Any) -> Any:
        values = split_arguments(arguments)[1]
        parameters = self._trace.bind_parameters(values)
        shape = parameters[self._first_vector_index].shape
        outputs = [tape.empty(shape, node.dtype) for node in self._trace.outputs]
        tape.call_and_record(self._run_kernel, *parameters, *outputs)
        return self._trace.build_result(values, outputs)


class LoopCache:
    """The compiled loops of this process, and the number of element updates planned so far."""

    def __init__(self) -> None:
        self.is_enabled = False
        self._planned_elements = 0.0
        self._loops: dict[Hashable, _CompiledLoop | None] = {}

    def plan_updates(self, size: int, steps: float) -> None:
        """Register `steps` updates of `size` parameters, and enable the loops at break-even."""
        if size >= _MIN_VECTOR_SIZE and not self.is_enabled:
            self._planned_elements += size * steps
            is_profitable = self._planned_elements >= _BREAK_EVEN_ELEMENTS
            self.is_enabled = is_profitable and bool(find_spec("numba"))

    def run_update(
        self, backend: Backend, function: Function, xp: Namespace, *arguments: Any
    ) -> Any:
        """Return function(xp, *arguments), for scalars and vectors of equal length."""
        if not self.is_enabled:
            return function(xp, *arguments)
        vector_indices = tuple(
            i for i, argument in enumerate(arguments) if getattr(argument, "ndim", 0)
        )
        first_vector = arguments[vector_indices[0]]
        if first_vector.ndim > 1 or first_vector.size < _MIN_VECTOR_SIZE:
            return function(xp, *arguments)
        key = function, split_arguments(arguments)[0], vector_indices
        if key not in self._loops:  # never while recording, which follows an unrecorded run
            self._loops[key] = None
            try:
                self._loops[key] = _CompiledLoop(function, arguments)
            except Exception as error:
                backend.report_fallback(f"{type(error).__name__} in Numba: {error}")
        loop = self._loops[key]
        return loop(*arguments) if loop else function(xp, *arguments)


loops = LoopCache()
