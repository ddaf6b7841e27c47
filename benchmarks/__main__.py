"""python -m benchmarks [NAME...] [--backend B] [--small]"""

import os
from importlib import import_module

import click

import gpubp

ANY_BACKEND = ["gradient", "convergence", "epoch"]
CPU_ONLY = [
    "accuracy",
    "validation",
    "robustness",
    "defaults",
    "intervals",
    "reading",
    "scale",
    "interfaces",
]
GPU_ONLY = ["kernels", "jobs"]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(ANY_BACKEND + CPU_ONLY + GPU_ONLY))
@click.option("--backend", default="cpu", help="cpu, cuda or cuda:N.")
@click.option("--small", is_flag=True, help="Use few rows, to test the GPU benchmarks' code.")
def main(names, backend, small):
    """Run the named benchmarks, or all that suit the backend. Keep the machine otherwise idle."""
    if small:
        os.environ["GPUBP_BENCHMARK_SMALL"] = "1"  # which worker processes inherit
    selected = gpubp.get_backend(backend)
    print(", ".join(f"{name}: {version}" for name, version in selected.get_versions().items()))
    for name in names or ANY_BACKEND + (CPU_ONLY if selected.name == "cpu" else GPU_ONLY):
        import_module(f"benchmarks.{name}").main(*[selected.name] * (name not in CPU_ONLY))


if __name__ == "__main__":
    main()
