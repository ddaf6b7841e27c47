"""`gpubp demo`."""

from time import perf_counter

import click

from gpubp.cli.options import backend_option, json_option
from gpubp.cli.report import print_result

_LAYERS = (400, 25, 10)
_ITERATIONS = 50


@click.command()
@backend_option
@json_option
def demo(backend: str, as_json: bool) -> None:
    """Run exercise 4 from end to end, on the bundled digits."""
    import numpy as np

    import gpubp
    from gpubp.utils.logs import log_message
    from gpubp.utils.progress import open_progress_bar

    selected = gpubp.get_backend(backend)
    log_message(f"Running on {selected.name}: {selected.reason}.")
    X, y = gpubp.load_digits()
    Y, params = gpubp.one_hot(y, range(10)), gpubp.init_params(_LAYERS, epsilon=0.12)

    with gpubp.Objective(_LAYERS, X[::50], Y[::50], lam=1.0, backend=selected) as sample:
        check = gpubp.check_gradient(sample, params)
    if not check.passed:
        raise click.ClickException(f"{check}; run gpubp check")

    start_time, X = perf_counter(), X.astype(np.float32)
    with (
        gpubp.Objective(_LAYERS, X, Y, lam=1.0, backend=selected) as objective,
        open_progress_bar(_ITERATIONS, "it", verbose=None) as advance,
    ):
        result = gpubp.minimize(
            objective,
            params,
            "lbfgs",
            _ITERATIONS,
            lambda progress: advance(f"cost {progress.cost:.4f}"),
        )
    seconds = perf_counter() - start_time
    h = gpubp.trace(gpubp.get_backend("cpu").asarray(result.params), _LAYERS, X, Y)["a3"]
    accuracy = float(np.mean(h.argmax(axis=1) == y))

    summary = {
        "backend": selected.name,
        "gradient_check": check.relative_difference,
        "cost": result.cost,
        "accuracy": accuracy,
        "iterations": result.iterations,
        "seconds": seconds,
    }
    lines = [
        f"backend         {selected.name}",
        f"gradient check  {check.relative_difference:.1e} (relative difference, float64)",
        f"cost            {result.cost:.4f} after {result.iterations} L-BFGS iterations, lam = 1",
        f"accuracy        {accuracy:.2%} of the 5,000 training digits",
        f"time            {seconds:.2f} s to train 400-25-10 in float32",
    ]
    print_result(as_json, summary, "\n".join(lines))
