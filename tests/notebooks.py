"""Execute the notebooks in this interpreter's environment: python -m tests.notebooks [--write]"""

import os
import tempfile
from pathlib import Path

import click
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]


def execute_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    # With no directories to search, the only kernel is that of this interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, timeout=600, record_timing=False)
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with tempfile.TemporaryDirectory() as directory:
        return client.execute(cwd=directory, env=environment, cleanup_kc=True)


@click.command()
@click.option("--write", is_flag=True, help="Store the new outputs in the notebooks.")
def main(write):
    paths = sorted((ROOT / "notebooks").glob("*.ipynb"))
    if not paths:
        raise click.ClickException("there are no notebooks to run")
    for path in paths:
        notebook = execute_notebook(path)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        image_count = sum("image/png" in output.get("data", ()) for output in outputs)
        if not image_count:
            raise click.ClickException(f"{path.name} produced no image")
        if write:
            nbformat.write(notebook, path)
        click.echo(f"{path.name}: ran, and produced {image_count} images")


if __name__ == "__main__":
    main()
