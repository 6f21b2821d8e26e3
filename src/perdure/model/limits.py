"""The stated limits. Input past one is refused before anything is stored."""

from perdure.model.errors import InvalidInput

MAX_PAYLOAD_BYTES = 16 * 1024 * 1024
MAX_CHUNK_BYTES = 1024 * 1024
MAX_NESTING = 100
MAX_CALLS = 250_000
MAX_NAME_LENGTH = 200
MAX_PAGE = 100_000


def check_name(what: str, name: object) -> str:
    """Ids and names are index keys and are printed, so they are short and printable."""
    if isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable():
        return name
    raise InvalidInput(
        f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.60}"
    )


def check_page(limit: int) -> int:
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE:
        raise InvalidInput(f"limit must be from 1 to {MAX_PAGE:,}, not {limit!r}")
    return limit


def check_priority(priority: int) -> int:
    if type(priority) is not int or abs(priority) > 1000:
        raise InvalidInput(f"priority must be a whole number from -1000 to 1000, not {priority!r}")
    return priority
