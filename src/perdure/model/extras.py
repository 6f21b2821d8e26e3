"""Optional parts of the install."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure.model.errors import MissingExtra


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs the package {error.name}; install Perdure with the extra "
            f'"{extra}", as in pip install "perdure[{extra}]"'
        ) from None
