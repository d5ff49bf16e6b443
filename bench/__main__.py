"""`gpuconv bench`, for the project's own results, which go to bench/results and need peers."""

import typer

from bench import RESULTS_DIR
from gpuconv.cli import escape_unencodable
from gpuconv.cli.bench import bench

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)

if __name__ == "__main__":
    escape_unencodable()
    app(prog_name="python -m bench", obj=RESULTS_DIR)
