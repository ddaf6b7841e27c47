"""A function of arrays as one kernel, generated from its Array API source."""

from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpubp.backends.base import Backend
from gpubp.backends.codegen.ir import Trace, split_arguments
from gpubp.backends.cuda import launches
from gpubp.backends.cuda.launches import Launch, Layout, Shape, Variant, get_strides, is_indexable
from gpubp.backends.verification import verify_generated_code
from gpubp.utils.arrays import Function, Namespace

_PLAN_CACHE_SIZE = 64  # for each function and signature


@cache
def compile_kernel(source: str, name: str) -> Any:
    return cupy.RawKernel(source, f"gpubp_{name}")


class _Plan(NamedTuple):
    launch: Launch
    strides: list[list[np.int32] | None]  # of each parameter; None for a number
    outputs: list[tuple[Shape, list[np.int32]]]


class _Specialization:
    """A function's kernels for arguments of one signature."""

    def __init__(self, function: Function, signature: Hashable) -> None:
        self.trace = Trace(function, signature)
        self.kernels: dict[Variant, Any] = {}
        self._plans = lru_cache(_PLAN_CACHE_SIZE)(self._make_plan)

    def _make_plan(self, layouts: Sequence[Layout], variant: Variant | None) -> _Plan | None:
        pairs = list(zip(self.trace.parameters, layouts, strict=True))
        if not all(is_indexable(*layout, node.dtype.itemsize) for node, layout in pairs if layout):
            return None
        shapes = launches.infer_shapes(self.trace, layouts)
        launch = launches.plan_launch(self.trace, shapes, variant)
        if launch is None:
            return None
        strides = [
            get_strides(*layout, node.dtype.itemsize) if layout else None for node, layout in pairs
        ]
        outputs = [
            (shape, get_strides(shape, [prod(shape[i + 1 :]) for i in range(len(shape))], 1))
            for shape in map(shapes.__getitem__, self.trace.outputs)
        ]
        return _Plan(launch, strides, outputs)

    def get_plan(self, parameters: Sequence[Any], variant: Variant | None = None) -> _Plan | None:
        layouts = [(x.shape, x.strides) if type(x) is cupy.ndarray else None for x in parameters]
        return self._plans(tuple(layouts), variant)

    def launch_kernel(
        self, kernel: Any, plan: _Plan, values: Sequence[Any], parameters: Sequence[Any]
    ) -> Any:
        trace, launch = self.trace, plan.launch
        arguments, outputs = [*launch.sizes], []
        for node, value, strides in zip(trace.parameters, parameters, plan.strides, strict=True):
            arguments += [value, *strides] if strides else [np.dtype(node.dtype).type(value)]
        for node, (shape, strides) in zip(trace.outputs, plan.outputs, strict=True):
            outputs.append(cupy.empty(shape, node.dtype))
            arguments += [outputs[-1], *strides]
        kernel(launch.grid, (launch.threads,), tuple(arguments), shared_mem=launch.shared_bytes)
        return trace.build_result(values, outputs)


class FusedFunction:
    """Each kernel is verified against NumPy before its first use.

    That never happens during a capture, because a warm-up run of the same step precedes it.
    """

    def __init__(self, backend: Backend, function: Function) -> None:
        self._backend, self._function = backend, function
        self._specializations: dict[Hashable, _Specialization] = {}
        self._has_failed = False

    def __call__(self, xp: Namespace, *arguments: Any) -> Any:
        # With another namespace, an enclosing function is being traced or verified.
        if self._has_failed or xp is not self._backend.xp:
            return self._function(xp, *arguments)
        signature, values = split_arguments(arguments)
        try:
            if signature not in self._specializations:
                self._specializations[signature] = _Specialization(self._function, signature)
            specialization = self._specializations[signature]
            parameters = specialization.trace.bind_parameters(values)
            plan = specialization.get_plan(parameters)
            if plan and plan.launch.variant not in specialization.kernels:
                self._compile_kernel(specialization, plan.launch, arguments)
        except MemoryError:
            raise
        except Exception as error:
            self._has_failed, plan = True, None
            self._backend.report_fallback(
                f"{type(error).__name__} in {self._function.__name__}: {error}"
            )
        if plan is None:
            return self._function(xp, *arguments)
        kernel = specialization.kernels[plan.launch.variant]
        return specialization.launch_kernel(kernel, plan, values, parameters)

    def _compile_kernel(
        self, specialization: _Specialization, launch: Launch, arguments: Sequence[Any]
    ) -> None:
        trace = specialization.trace
        kernel = compile_kernel(launches.render_source(trace, launch), trace.name)

        def run_kernel(*samples: Any) -> Any:
            values = split_arguments(samples)[1]
            parameters = trace.bind_parameters(values)
            plan = specialization.get_plan(parameters, launch.variant)
            assert plan is not None
            return specialization.launch_kernel(kernel, plan, values, parameters)

        verify_generated_code(trace, run_kernel, arguments, self._backend.asarray)
        specialization.kernels[launch.variant] = kernel
