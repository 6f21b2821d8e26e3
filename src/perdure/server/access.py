"""Who is asking, and what each role may do."""

import asyncio
import ipaddress
import re
import time
from base64 import b64decode
from contextlib import suppress
from enum import Enum
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from perdure.model.errors import AccessDenied
from perdure.model.keys import KeyRecord, Role, hash_of
from perdure.server.sessions import Session
from perdure.store.interface import Store

_FRESH_SECONDS = 1.0
_PROXY_HEADER = re.compile(r"forwarded|via|x-forwarded-.*|.*-(real|client|connecting)-ip")
# Someone at this machine, while no admin key exists.
LOCAL_USER = KeyRecord("local user", Role.ADMIN, None, "", 0)


class Need(Enum):
    """The rule of a route: the roles that may use it."""

    NOTHING = frozenset[Role]()
    ANY_KEY = frozenset(Role)
    READ = frozenset({Role.VIEWER, Role.CLIENT, Role.ADMIN})
    ACT = frozenset({Role.CLIENT, Role.ADMIN})
    WORK = frozenset({Role.WORKER, Role.ADMIN})
    ADMINISTER = frozenset({Role.ADMIN})


def unknown(message: str) -> AccessDenied:
    error = AccessDenied(message)
    error.is_final = True
    return error


def require(key: KeyRecord, need: Need) -> None:
    if need is Need.WORK and key is LOCAL_USER:
        raise unknown(
            "a worker always needs a key; make one with `perdure keys create NAME --role worker`"
        )
    if key.role not in need.value:
        roles = " or ".join(sorted(need.value))
        raise AccessDenied(f"the key {key.name!r} has the role {key.role}; this needs {roles}")


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _visited_host(request: HTTPConnection) -> str:
    """As in the address bar, also if a proxy has put its own choice in `Host`."""
    hosts = request.headers.get("x-forwarded-host") or request.headers.get("host", "")
    return hosts.partition(",")[0]


def is_same_origin(request: HTTPConnection) -> bool:
    """False for whatever a page of another site has made the browser send."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if site is not None:
        navigates = (
            request.scope.get("method") == "GET"
            and request.headers.get("sec-fetch-mode") == "navigate"
        )
        return site in ("same-origin", "none") or navigates
    return origin is None or origin.partition("://")[2] == _visited_host(request)


class Doorkeeper:
    def __init__(self, trust_local: bool) -> None:
        self._trust_local = trust_local
        self._keys: dict[str, KeyRecord] = {}
        self._by_tag: dict[str, KeyRecord] = {}
        self._has_admin = True
        self._read_at = -_FRESH_SECONDS
        self._reading = asyncio.Lock()

    def forget(self) -> None:
        self._read_at = -_FRESH_SECONDS

    async def _refresh(self, store: Store, since: float) -> None:
        """Requests that come together share one read, however many bad keys they bring."""
        async with self._reading:
            if self._read_at < since:
                began, keys = time.monotonic(), await store.keys()
                self._keys = {key.hash: key for key in keys}
                self._by_tag = {key.tag: key for key in keys if key.revoked_at is None}
                self._has_admin = any(key.role is Role.ADMIN for key in keys)
                self._read_at = began

    async def by_tag(self, store: Store, tag: str) -> KeyRecord | None:
        await self._refresh(store, time.monotonic() - _FRESH_SECONDS)
        return self._by_tag.get(tag)

    async def identify(
        self, store: Store, request: HTTPConnection, secret: str | None
    ) -> KeyRecord:
        if isinstance(secret, Session):
            return await self._signed_in(store, secret)
        now, digest = time.monotonic(), hash_of(secret or "")
        # A key that was made a moment ago works at once, and so does the first admin key's lock.
        if digest not in self._keys and (secret or not self._has_admin):
            await self._refresh(store, now)
        elif self._read_at < now - _FRESH_SECONDS:
            await self._refresh(store, now - _FRESH_SECONDS)
        if not secret:
            return self._local_user(request)
        if (key := self._keys.get(digest)) is None:
            raise unknown("the API key is not one of this server's")
        if key.revoked_at is not None:
            raise unknown(f"the API key {key.name!r} has been revoked")
        return key

    async def _signed_in(self, store: Store, session: Session) -> KeyRecord:
        if session.tag not in self._by_tag:  # its key may have been made a moment ago
            await self._refresh(store, time.monotonic())
        key = await self.by_tag(store, session.tag)
        if key is None or not session.proves(key, store.now()):
            raise unknown("your sign-in has ended; sign in again")
        return key

    def _local_user(self, request: HTTPConnection) -> KeyRecord:
        caller = request.client.host if request.client else None
        if self._has_admin or not self._trust_local or not is_loopback(caller):
            raise unknown("this needs an API key, as in the header Authorization: Bearer KEY")
        host = None
        with suppress(ValueError):
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname
        origin = request.headers.get("origin", f"//{request.headers.get('host')}")
        is_own = origin.partition("//")[2] == request.headers.get("host")
        is_forwarded = any(map(_PROXY_HEADER.fullmatch, request.headers))
        if is_forwarded or not (is_loopback(host) and is_own and is_same_origin(request)):
            raise AccessDenied("a request from another site, or through a proxy, needs an API key")
        return LOCAL_USER


def _credentials(request: HTTPConnection, wanted: str) -> str:
    scheme, _, secret = request.headers.get("authorization", "").strip().partition(" ")
    return secret.strip() if scheme.lower() == wanted else ""


def cookie_name(request: HTTPConnection) -> str:
    """Cookies ignore ports, and two servers on one host must not sign each other out."""
    port = _visited_host(request).rpartition(":")[2]
    return f"perdure_session_{port}" if re.fullmatch("[0-9]+", port) else "perdure_session"


def credential(request: HTTPConnection) -> str | None:
    """The key in the header, or the dashboard's sign-in, which other sites cannot use."""
    if (secret := _credentials(request, "bearer")) or not is_same_origin(request):
        return secret or None
    return Session(request.cookies.get(cookie_name(request), "")) or None


def bearer_or_password(request: HTTPConnection) -> str | None:
    """A browser sends a password unasked, for other sites too: only for pages that hold no data."""
    with suppress(ValueError):
        typed = b64decode(_credentials(request, "basic")).decode().partition(":")[2]
        return typed.strip() or credential(request)
    return None
