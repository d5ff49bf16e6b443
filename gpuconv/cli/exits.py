"""How a command ends. Scripts rely on these statuses."""

from typing import NoReturn

import typer

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


def stop(message: object, status: int) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(status)
