"""An epoch of Adam on Fashion-MNIST, 784-256-128-10, in batches of 200."""

import statistics
from functools import partial

import numpy as np

import gpubp
from benchmarks import cases, peers
from benchmarks.harness import (
    Contenders,
    compute_median_ratio,
    filter_installed,
    format_duration,
    print_heading,
    print_row,
    time_call,
)

BATCH_SIZE = 200
WARM_UP_EPOCHS = 7  # after which gpubp uses its compiled update, if Numba is installed
UNROLLED_STEPS = 10  # in an iteration of JAX's loop, which on a GPU returns to the host


def make_gpubp_epoch(case, backend):
    objective = gpubp.Objective(*case, backend=backend)
    state = objective.backend.asarray(case.make_params())

    def run_epoch():
        nonlocal state
        state = gpubp.minimize(objective, state, "adam", 1, batch_size=BATCH_SIZE)

    return run_epoch


def make_torch_epoch(case, backend, use_graph=False):
    """With `use_graph`, the whole epoch is one CUDA graph."""
    import torch

    leaves, X, Y, compute_loss, _ = peers.make_torch_model(case, case.make_params(), backend)
    optimizer = torch.optim.Adam(leaves, fused=True, capturable=use_graph)
    order = torch.randperm(len(X), device=backend)

    def run_batches():
        for rows in order.split(BATCH_SIZE):
            optimizer.zero_grad()
            (J := compute_loss(X.index_select(0, rows), Y[rows])).backward()
            optimizer.step()
        return J.detach()

    run_steps = peers.capture_torch_graph(run_batches) if use_graph else run_batches

    def run_epoch():
        torch.randperm(len(X), out=order)
        return run_steps().item()

    return run_epoch


def make_jax_epoch(case, backend, unroll=1):
    import jax
    import optax

    leaves, X, Y, compute_cost = peers.make_jax_model(case, case.make_params(), backend)
    optimizer, rng = optax.adam(1e-3), np.random.default_rng(0)
    state = leaves, optimizer.init(leaves)

    @jax.jit
    def run_batches(state, batches, X, Y):
        def take_step(state, rows):
            J, grad = jax.value_and_grad(compute_cost)(state[0], X[rows], Y[rows])
            update, moments = optimizer.update(grad, state[1])
            return (optax.apply_updates(state[0], update), moments), J

        return jax.lax.scan(take_step, state, batches, unroll=unroll)

    def run_epoch():
        nonlocal state
        state, costs = run_batches(state, rng.permutation(len(X)).reshape(-1, BATCH_SIZE), X, Y)
        return np.asarray(costs)

    return run_epoch


EPOCHS = {
    "gpubp": make_gpubp_epoch,
    "torch": make_torch_epoch,
    "jax": make_jax_epoch,
    "torch_graph": partial(make_torch_epoch, use_graph=True),
    "jax_unrolled": partial(make_jax_epoch, unroll=UNROLLED_STEPS),
}


def make_case():
    return cases.make_fashion_case((256, 128), 0.0, "relu", "softmax").astype("float32")


def make_measurement(library, backend):
    run_epoch = EPOCHS[library](make_case(), backend)
    for _ in range(WARM_UP_EPOCHS if library == "gpubp" else 2):
        run_epoch()
    return lambda _: time_call(run_epoch)[0]


def main(backend):
    names = filter_installed("torch", "jax", *["torch_graph", "jax_unrolled"] * (backend != "cpu"))
    with Contenders(["gpubp", *names], backend) as contenders:
        times = contenders.run_rounds(make_measurement, backend)
    print_heading(__doc__, "library", "time", "ratio")
    for name, rounds in times.items():
        ratio = compute_median_ratio(times["gpubp"], rounds)
        print_row(name, format_duration(statistics.median(rounds)), f"{ratio:.2f}")
