"""Time to the cost that the peers' L-BFGS reaches in 200 iterations.

A curve is a list of (seconds, cost), timed after a run that warms up and compiles. The peers start
with their data on the device. gpubp is timed both with a new `Objective`, which copies the data and
records its steps, and with a warm one, whose preconditioner is still computed again.
"""

import statistics
import time
from functools import partial

import numpy as np

import gpubp
from benchmarks import cases, peers
from benchmarks.harness import (
    IS_SMALL,
    Contenders,
    filter_installed,
    format_duration,
    print_heading,
    print_row,
    time_call,
)

PEER_ITERATIONS, GPUBP_ITERATIONS = (3, 3) if IS_SMALL else (200, 120)
HISTORY = 10
LABELS = {"gpubp": "gpubp", "torch": "torch.optim.LBFGS", "optax": "optax.lbfgs"}
PROBLEMS = {  # and the number of seeds
    "exercise 4": (cases.make_exercise4_case, 5),
    "its digits, 400-64-32-10": (
        lambda: cases.make_exercise4_case()._replace(layers=(400, 64, 32, 10)),
        5,
    ),
    "Fashion-MNIST, 784-64-10": (cases.make_fashion_case, 1),
}


def make_torch_run(case, backend):
    import torch

    def run_lbfgs(seed, iteration_count=PEER_ITERATIONS):
        model = peers.make_torch_model(case, case.make_params(seed), backend)
        leaves, X, Y, compute_loss, compute_penalty = model
        optimizer = torch.optim.LBFGS(
            leaves, 1, iteration_count, 10 * iteration_count, 0, 0, HISTORY, "strong_wolfe"
        )
        times, costs, start = [], [], time.perf_counter()

        def evaluate_cost():
            optimizer.zero_grad()
            (J := compute_loss(X, Y) + compute_penalty()).backward()
            costs.append(J.item())
            times.append(time.perf_counter() - start)
            return J.detach()

        optimizer.step(evaluate_cost)
        return list(zip(times, np.minimum.accumulate(costs), strict=True))

    run_lbfgs(0, 3)
    return run_lbfgs


def make_optax_run(case, backend):
    """All iterations are one compiled `scan`, whose time is divided evenly among them."""
    import jax
    import optax

    _, X, Y, compute_cost = peers.make_jax_model(case, case.make_params(), backend)
    optimizer = optax.lbfgs(memory_size=HISTORY)

    @jax.jit
    def run_iterations(leaves, X, Y):
        objective = partial(compute_cost, a=X, Y=Y)

        def take_step(carry, _):
            leaves, state = carry
            J, grad = optax.value_and_grad_from_state(objective)(leaves, state=state)
            extras = {"value": J, "grad": grad, "value_fn": objective}
            update, state = optimizer.update(grad, state, leaves, **extras)
            return (optax.apply_updates(leaves, update), state), optax.tree.get(state, "value")

        return jax.lax.scan(take_step, (leaves, optimizer.init(leaves)), length=PEER_ITERATIONS)

    def run_lbfgs(seed):
        leaves = jax.block_until_ready(
            peers.make_jax_model(case, case.make_params(seed), backend)[:3]
        )[0]
        seconds, costs = time_call(lambda: np.asarray(run_iterations(leaves, X, Y)[1]))
        return list(zip(np.linspace(0, seconds, len(costs) + 1)[1:], costs, strict=True))

    run_lbfgs(0)
    return run_lbfgs


def make_gpubp_run(case, backend, is_warm=False):
    warm_objective = gpubp.Objective(*case, backend=backend) if is_warm else None

    def run_lbfgs(seed):
        params, curve, start = case.make_params(seed), [], time.perf_counter()
        if warm_objective:  # new factors invalidate the inverse of the inputs' covariance
            warm_objective.set_penalty(case.lam, np.ones(case.layers[0]))

        def record_cost(progress):
            curve.append((time.perf_counter() - start, progress.cost))

        objective = warm_objective or gpubp.Objective(*case, backend=backend)
        gpubp.minimize(objective, params, "lbfgs", GPUBP_ITERATIONS, record_cost)
        return curve

    run_lbfgs(0)
    return run_lbfgs


RUNS = {
    "gpubp": make_gpubp_run,
    "gpubp_warm": partial(make_gpubp_run, is_warm=True),
    "torch": make_torch_run,
    "optax": make_optax_run,
}


def make_measurement(library, problem, backend):
    return RUNS[library](PROBLEMS[problem][0]().astype("float32"), backend)


def plot_curves(panels, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(panels), figsize=(12, 3.6), layout="constrained")
    for ax, (problem, curves) in zip(np.atleast_1d(axes), panels.items(), strict=True):
        for name, curve in curves.items():
            ax.plot(*np.transpose(curve), label=name, linewidth=2.5 if name == "gpubp" else 1.3)
        min_cost = min(curve[-1][1] for curve in curves.values())
        ax.set(title=problem, xlabel="seconds", ylabel="cost J")
        ax.set(ylim=(0.9 * min_cost, 2.5 * min_cost), xlim=0)
        ax.grid(alpha=0.3)
        ax.legend()
    figure.savefig(path, dpi=110)


def format_comparison(curves, peer_ends):
    """Return gpubp's median time to the peer's cost, and the ratio with its range."""
    times = [
        next((seconds for seconds, J in curve if target >= J), np.inf)
        for curve, (_, target) in zip(curves, peer_ends, strict=True)
    ]
    ratios = [end[0] / seconds for end, seconds in zip(peer_ends, times, strict=True)]
    extremes = f" ({min(ratios):.1f} to {max(ratios):.1f})" if len(ratios) > 1 else ""
    return format_duration(statistics.median(times)), f"{statistics.median(ratios):.1f}{extremes}"


def main(backend, image_path="cost-against-time.png"):
    print_heading(
        "Time to a peer's cost after 200 iterations of L-BFGS (float32; medians over the seeds).",
        *("problem", "peer", "its cost", "its time"),
        *("new objective", "ratio", "warm objective", "ratio"),
    )
    panels, peer_names = {}, filter_installed("torch", "optax")
    with Contenders(["gpubp", "gpubp_warm", *peer_names], backend) as contenders:
        for problem, (_, seed_count) in PROBLEMS.items():
            curves = contenders.run_rounds(make_measurement, problem, backend, count=seed_count)
            panels[problem] = {LABELS[name]: curves[name][0] for name in ("gpubp", *peer_names)}
            for name in peer_names:
                ends = [curve[-1] for curve in curves[name]]
                seconds, cost = np.median(ends, axis=0)
                new, warm = (format_comparison(curves[x], ends) for x in ("gpubp", "gpubp_warm"))
                print_row(
                    problem, LABELS[name], f"{cost:.4f}", format_duration(seconds), *new, *warm
                )
    plot_curves(panels, image_path)
    print(f"\nThe curves of seed 0 are in {image_path}.")
