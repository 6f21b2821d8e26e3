"""Routes that each have a rule, bounded bodies, exact JSON and one shape of error."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.convertors import Convertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.client.client import Client
from perdure.model import codec, errors
from perdure.model.keys import KeyRecord
from perdure.model.limits import MAX_PAYLOAD_BYTES
from perdure.server.access import (
    LOCAL_USER,
    Doorkeeper,
    Need,
    bearer_or_password,
    credential,
    require,
)
from perdure.store.link import Link
from perdure.store.remote.protocol import Refusal

log = logging.getLogger("perdure")

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Awaitable[Any]])
MAX_BODY_BYTES = MAX_PAYLOAD_BYTES + 1024 * 1024  # for a value in its envelope
_SCHEMAS = "#/components/schemas/{name}"


class TooLarge(errors.InvalidInput):
    pass


class Stopping(errors.StoreUnavailable):
    def __init__(self) -> None:
        super().__init__("the server is stopping; ask again, or ask another")


_STATUSES: list[tuple[Any, int]] = [
    (TooLarge, 413),
    ((errors.UnknownWorkflow, LookupError), 404),
    (errors.InvalidInput, 422),
    ((errors.RunConflict, errors.WorkflowError), 409),
    (errors.StoreUnavailable, 503),
    (errors.StoreError, 500),
]


@dataclass
class Call:
    """One request, and who makes it."""

    request: Request
    key: KeyRecord
    client: Client
    link: Link

    async def read(self, most: int = MAX_BODY_BYTES) -> bytes:
        refusal = TooLarge(f"the body is larger than the limit of {most >> 20} MiB")
        declared = self.request.headers.get("content-length", "0")
        if not declared.isdecimal() or len(declared) > 12 or int(declared) > most:
            raise refusal
        pieces, size = [], 0
        async for piece in self.request.stream():
            if (size := size + len(piece)) > most:
                raise refusal
            pieces.append(piece)
        return b"".join(pieces)

    async def json(self, shape: Any) -> Any:
        """No body is the same as an empty object, or as null where any value would do."""
        data = (await self.read(MAX_PAYLOAD_BYTES)).removeprefix(b"\xef\xbb\xbf").strip()
        value = codec.parse_json(data, "the body") if data else None
        try:
            return value if shape is Any else msgspec.convert({} if value is None else value, shape)
        except msgspec.ValidationError as error:
            raise errors.InvalidInput(f"the body: {error}".replace("`$.", "`")) from None

    async def unless_stopping(self, waiting: Awaitable[T]) -> T:
        """For a long wait, which must not hold up the server's stop."""
        work = asyncio.ensure_future(waiting)
        stop = asyncio.create_task(self.request.app.state.stopping.wait())
        try:
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise Stopping
            return work.result()
        finally:
            work.cancel()
            stop.cancel()


async def admit(request: Request, need: Need, secret: str | None) -> Call:
    client: Client = request.app.state.client
    doorkeeper: Doorkeeper = request.app.state.doorkeeper
    link, key = await client._open(), LOCAL_USER
    if need is not Need.NOTHING:
        key = await doorkeeper.identify(link.store, request, secret)
        require(key, need)
    return Call(request, key, client, link)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(codec.dump_plain(value), status, media_type="application/json")


class Routes:
    """The only way to add a route, so that none is without a rule."""

    def __init__(self, tag: str, find_key: Callable[[Request], str | None] = credential) -> None:
        self._find_key = find_key
        self.router = APIRouter(tags=[tag])
        self.types: list[Any] = [Refusal]

    def add(
        self, route: str, need: Need, status: int = 200, *, or_empty: bool = False, **extra: Any
    ) -> Callable[[F], F]:
        """The function takes a `Call`, then path and query parameters, and maybe a `body`.

        That is JSON of its type or, as `bytes`, a file.
        """
        method, path = route.split()

        def register(function: F) -> F:
            signature = inspect.signature(function)
            _, *parameters = signature.parameters.values()
            body, returns = signature.parameters.get("body"), signature.return_annotation

            async def endpoint(request: Request, **values: Any) -> Response:
                call = await admit(request, need, self._find_key(request))
                if body is not None:
                    shape = body.annotation
                    values["body"] = await (call.read() if shape is bytes else call.json(shape))
                result = await function(call, **values)
                if isinstance(result, Response):
                    return result
                return (
                    Response(status_code=204) if returns is None else json_response(result, status)
                )

            own = inspect.Parameter(
                "request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request
            )
            shown = inspect.Signature([own, *(p for p in parameters if p is not body)])
            vars(endpoint).update(__signature__=shown, need=need, find_key=self._find_key)
            code = 204 if returns is None else status
            responses: dict[Any, Any] = {"4XX": self._content(Refusal) | {"description": "Refused"}}
            if returns not in (None, Response):
                responses[code] = self._content(returns)
            if or_empty:
                responses[204] = {"description": "Nothing came in time"}
            described: dict[str, Any] = {"security": [] if need is Need.NOTHING else [{"key": []}]}
            if body is not None:
                described["requestBody"] = self._content(body.annotation)
            roles = f"Roles: {', '.join(sorted(need.value))}." if need.value else ""
            self.router.add_api_route(
                path.replace("}", ":segment}"),
                endpoint,
                methods=[method],
                name=function.__name__,
                operation_id=function.__name__,
                description=f"{inspect.getdoc(function) or ''}\n\n{roles}".strip(),
                status_code=code,
                responses=responses,
                openapi_extra=described,
                **extra,
            )
            return function

        return register

    def _content(self, shape: Any) -> dict[str, Any]:
        if shape is bytes:
            return {"content": {"text/plain": {"schema": {"type": "string"}}}}
        self.types.append(shape)
        (schema,), _ = msgspec.json.schema_components([shape], ref_template=_SCHEMAS)
        return {"content": {"application/json": {"schema": schema}}}


def components(all_routes: list[Routes]) -> dict[str, Any]:
    types = [shape for routes in all_routes for shape in routes.types]
    _, schemas = msgspec.json.schema_components(types, ref_template=_SCHEMAS)
    return {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}


class _Segment(Convertor[str]):
    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return unquote(value)

    def to_string(self, value: str) -> str:
        return value.replace("%", "%25").replace("/", "%2F")


register_url_convertor("segment", _Segment())


class KeepSlashes:
    """An id may hold a slash. Servers decode %2F before routing, so this routes on the raw path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if b"%" in (raw := scope.get("raw_path") or b""):
            segments = (_Segment().to_string(unquote(s)) for s in raw.decode("latin-1").split("/"))
            scope = {**scope, "path": "/".join(segments)}
        await self._app(scope, receive, send)


def refusal_for(error: Exception) -> tuple[int, Refusal]:
    if isinstance(error, errors.AccessDenied):
        return 401 if error.is_final else 403, Refusal("AccessDenied", str(error))
    if isinstance(error, RequestValidationError):
        problems = [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()]
        return 422, Refusal("InvalidInput", "; ".join(problems))
    if isinstance(error, HTTPException):
        return error.status_code, Refusal("HTTPError", error.detail)
    if isinstance(error, ClientDisconnect):
        return 400, Refusal("InvalidInput", "the body was cut off")
    if isinstance(error, TimeoutError):
        return 408, Refusal("TimeoutError", str(error))
    if not isinstance(error, errors.PerdureError):
        return 500, Refusal("InternalError", "the server failed; its log has the cause")
    status = next((code for kind, code in _STATUSES if isinstance(error, kind)), 409)
    name = next(cls.__name__ for cls in type(error).__mro__ if hasattr(errors, cls.__name__))
    if status >= 500 and not isinstance(error, Stopping):  # its text names the database
        log.error("a request failed: %s", error)
        return status, Refusal(name, "the server cannot use its database; its log has the cause")
    return status, Refusal(name, str(error))


async def _refuse(request: Request, error: Exception) -> Response:
    endpoint = vars(request.scope.get("endpoint", _refuse))
    if isinstance(error, RequestValidationError):  # which comes before the route looks at the key
        try:
            await admit(request, endpoint["need"], endpoint["find_key"](request))
        except errors.PerdureError as denial:
            error = denial
    status, refusal = refusal_for(error)
    if isinstance(error, HTTPException) and "need" not in endpoint:
        if (path := request.scope["path"]).endswith("/"):
            # Relative, since a proxy may have stripped a prefix or ended TLS.
            last, query = quote(path.split("/")[-2], safe="%"), request.url.query
            return RedirectResponse(f"../{last}?{query}".removesuffix("?"))
        refusal.detail = f"this server has no route {path!r:.200}"
    response = json_response(refusal, status)
    response.headers.update(getattr(error, "headers", None) or {})
    if status == 401:
        asks = endpoint.get("find_key") is bearer_or_password
        response.headers["WWW-Authenticate"] = 'Basic realm="Perdure"' if asks else "Bearer"
    return response


def handle_errors(app: FastAPI) -> None:
    expected = RequestValidationError, HTTPException, ClientDisconnect, TimeoutError
    for kind in errors.PerdureError, *expected, Exception:
        app.add_exception_handler(kind, _refuse)
