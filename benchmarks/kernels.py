"""The time of each kernel in an evaluation, an L-BFGS iteration, a K-FAC refresh and an Adam step.

The times come from CUPTI, through PyTorch's profiler, which sees every kernel in the process.
"""

import gpubp
from benchmarks import cases, epoch
from benchmarks.harness import filter_installed, format_duration, print_heading, print_row

NAME_LENGTH = 60
WARM_UP_ITERATIONS = 31  # after which the next iteration has no refresh


def profile_kernels(function):
    """Return the name and the seconds of each kernel and copy that a call launches."""
    import cupy

    for _ in range(3):
        function()
    if not filter_installed("torch"):
        print("The kernel times were SKIPPED: PyTorch is not installed.")
        return []
    from torch.profiler import ProfilerActivity, profile

    cupy.cuda.runtime.deviceSynchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        cupy.cuda.runtime.deviceSynchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name[:NAME_LENGTH], event.time_range.elapsed_us() / 1e6) for event in events]


def print_kernels(title, function, repeat_count=1):
    """Print the calls and the time of each kernel, divided by `repeat_count`."""
    durations = {}
    for name, seconds in profile_kernels(function):
        durations.setdefault(name, []).append(seconds / repeat_count)
    print_heading(title, "kernel", "launches", "time")
    for name, times in durations.items():
        print_row(name, f"{len(times) / repeat_count:.2g}", format_duration(sum(times)))
    total = [seconds for times in durations.values() for seconds in times]
    print_row("total", f"{len(total) / repeat_count:.3g}", format_duration(sum(total)))


def bind_case(case, backend, precision="float32"):
    case = case.astype("float32")
    objective = gpubp.Objective(*case, backend=backend, precision=precision)
    return objective, objective.backend.asarray(case.make_params())


def main(backend):
    objective, params = bind_case(cases.make_exercise4_case(), backend)
    print_kernels("An evaluation of exercise 4.", lambda: objective(params))
    result = gpubp.minimize(objective, params, max_iter=WARM_UP_ITERATIONS)
    state = result.state._replace(iteration=1)  # no multiple of the refresh interval
    print_kernels("An L-BFGS iteration.", lambda: result.method.step(objective, state, 1))
    refresh = objective.preconditioner.estimate
    print_kernels("A K-FAC refresh.", lambda: refresh(state.params, state.grad, 0))

    objective, params = bind_case(epoch.make_case(), backend)
    print_kernels(
        "An Adam step of 784-256-128-10.",
        lambda: gpubp.minimize(objective, params, "adam", 1, batch_size=epoch.BATCH_SIZE),
        objective.rows // epoch.BATCH_SIZE,
    )
    for precision in ("float32", "tf32"):
        case = cases.make_fashion_case((1024, 1024), 1.0, "relu", "softmax")
        wide = bind_case(case, backend, precision)
        print_kernels(f"An evaluation of 784-1024-1024-10, {precision}.", lambda w=wide: w[0](w[1]))
