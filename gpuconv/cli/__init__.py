"""The `gpuconv` command."""

import io
import sys
from typing import Annotated

import typer

from gpuconv.cli import bench, info, plan, tune, validate
from gpuconv.cli.compile import compile_layers
from gpuconv.cli.json_output import CommandWithJson
from gpuconv.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"gpuconv {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_show_version, help="Show the release and exit.")


def escape_unencodable() -> None:
    """A layer's name may have letters that the output's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@app.callback()
def main(version: Annotated[bool, _VERSION] = False) -> None:
    """Convolution for CuPy arrays on hand-written CUDA kernels."""
    escape_unencodable()


@app.command("info")
def _show_info() -> None:
    """Show the GPUs, the driver, NVRTC and the kernel cache, and what is missing."""
    typer.echo(info.report())


app.command(cls=CommandWithJson)(plan.plan)
app.command()(validate.validate)
app.command(cls=CommandWithJson)(tune.tune)
app.command()(bench.bench)
app.command("compile")(compile_layers)
