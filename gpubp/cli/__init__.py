"""The `gpubp` command. Each subcommand imports the library only when it runs."""

import sys
from typing import Any

import click

from gpubp import __version__
from gpubp.cli.check import check
from gpubp.cli.demo import demo
from gpubp.cli.diagnose import diagnose
from gpubp.cli.evaluate import evaluate
from gpubp.cli.explain import explain
from gpubp.cli.export import export
from gpubp.cli.predict import predict
from gpubp.cli.report import USER_ERRORS, print_error
from gpubp.cli.streams import guard_streams
from gpubp.cli.train import train


class _Group(click.Group):
    """Reports a user error as one line, with exit status 1."""

    def main(self, *arguments: Any, **settings: Any) -> Any:
        try:
            return super().main(*arguments, **settings)
        except USER_ERRORS as error:
            print_error(error)
            sys.exit(1)


@click.group(
    cls=_Group,
    commands=[train, predict, evaluate, explain, export, diagnose, check, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="gpubp")
def group() -> None:
    """Train multilayer perceptrons on a GPU or the CPU."""


def main() -> None:
    """Run the command line; the entry point of the `gpubp` script."""
    with guard_streams():
        group(prog_name="gpubp")
