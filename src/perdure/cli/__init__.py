"""The `perdure` command: wiring and rendering over `Client` and `Worker`."""

from perdure.cli.app import main

__all__ = ["main"]
