"""Database URLs, in SQLAlchemy's spelling. No message here ever holds a password."""

import os
import re

from msgspec import Struct

from perdure.model.errors import InvalidInput

DEFAULT_URL = "sqlite:///perdure.db"
MEMORY = ":memory:"

_DIALECTS = {
    "sqlite": "sqlite",
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
}
_EXAMPLES = (
    "sqlite:///perdure.db, postgresql://user:password@host/db or mysql://user:password@host/db"
)
# A user, a password and an option's value may each hold a bare "@", so the first that fits wins.
_SERVER = (
    r"(?:(?P<user>[^:/]*?)(?::(?P<password>.*?))?@)??"
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[^:/?@]*))(?::(?P<port>\d{1,5}))?"
    r"(?:/(?P<database>[^?@]*))?(?:\?(?P<query>[^@]*|[\w-]+=.*))?"
)


class DatabaseUrl(Struct, frozen=True):
    dialect: str
    database: str
    host: str = ""
    port: int | None = None
    user: str = ""
    password: str = ""
    options: tuple[tuple[str, str], ...] = ()

    @property
    def address(self) -> str:
        """The host as a URL spells it."""
        return f"[{self.host}]" if ":" in self.host and self.host[0] != "/" else self.host

    def __str__(self) -> str:
        if self.dialect == "sqlite":
            return self.database
        user = f"{self.user}@" if self.user else ""
        port = f":{self.port}" if self.port else ""
        return f"{self.dialect}://{user}{self.address}{port}/{self.database}"

    __repr__ = __str__  # without the password


class ServerUrl(Struct, frozen=True):
    base: str
    api_key: str | None = None

    def __str__(self) -> str:
        return self.base

    __repr__ = __str__  # without the key


def locate(
    database_url: str | None, server_url: str | None, api_key: str | None
) -> DatabaseUrl | ServerUrl:
    """What is given comes before the environment, where a server comes before a database."""
    if database_url is not None and server_url is not None:
        raise InvalidInput("give a database's URL or a server's, not both")
    if database_url is None:
        server_url = server_url or os.environ.get("PERDURE_SERVER_URL") or None
    if server_url is None:
        if api_key is not None:
            raise InvalidInput("an API key is for a server; give the server's URL too")
        return parse_url(database_url)
    if not re.fullmatch(r"(?i)https?://[^\s/@?#]+(/[^\s@?#]*)?", server_url.strip()):
        raise InvalidInput("the server's URL must be like http://host:8080, with no password in it")
    key = (api_key or os.environ.get("PERDURE_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidInput("the API key has characters that no key has")
    return ServerUrl(server_url.strip().rstrip("/"), key or None)


def default_database() -> str:
    return os.environ.get("PERDURE_DATABASE_URL") or DEFAULT_URL


def parse_url(url: str | None) -> DatabaseUrl:
    if url is None:
        url = default_database()
    parts = re.fullmatch(r"([A-Za-z0-9]+)(?:\+\w+)?://(.*)", str(url).strip(), re.DOTALL)
    if not parts:
        raise InvalidInput(f"the database URL is not a URL; write one such as {_EXAMPLES}")
    scheme, rest = parts.groups()
    dialect = _DIALECTS.get(scheme.lower())
    if dialect is None:
        raise InvalidInput(f"the database URL has the unknown scheme {scheme!r}; use {_EXAMPLES}")
    return _parse_sqlite(rest) if dialect == "sqlite" else _parse_server(dialect, rest)


def _parse_sqlite(rest: str) -> DatabaseUrl:
    path, _, query = rest.partition("?")
    if path not in ("", MEMORY) and (not path.startswith("/") or path == "/"):
        raise InvalidInput(
            "an SQLite URL is sqlite:///relative/file.db, sqlite:////absolute/file.db "
            "or sqlite:///:memory:"
        )
    if query:
        raise InvalidInput("an SQLite URL takes no options; remove the part from `?` on")
    if path.removeprefix("/") in ("", MEMORY):
        return DatabaseUrl("sqlite", MEMORY)
    # Resolved, so that every process finds the same lock files, whatever link it came by.
    return DatabaseUrl("sqlite", os.path.realpath(os.path.expanduser(path[1:])))


def _parse_server(dialect: str, rest: str) -> DatabaseUrl:
    from urllib.parse import parse_qsl, unquote

    parts = re.fullmatch(_SERVER, rest, re.DOTALL)
    if not parts or int(parts["port"] or 0) > 65_535:
        raise InvalidInput(
            f"the database URL does not have the form {dialect}://user:password@host:port/database"
        )
    text = {name: unquote(value or "") for name, value in parts.groupdict().items()}
    return DatabaseUrl(
        dialect,
        text["database"],
        text["ipv6"] or text["host"],
        int(parts["port"]) if parts["port"] else None,
        text["user"],
        text["password"],
        tuple(parse_qsl(parts["query"] or "")),
    )
