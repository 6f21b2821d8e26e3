"""What all pages share: routes that answer a browser, links, templates and forms' bodies.

Every link is relative, so the pages work under any prefix, also one that a proxy strips.
"""

from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qsl, quote, urlencode

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct
from starlette.datastructures import ImmutableMultiDict

from perdure.model import codec
from perdure.model.errors import AccessDenied, InvalidInput, PerdureError
from perdure.model.status import FINISHED, RUN_STATUSES, STOPPED
from perdure.server.access import LOCAL_USER, Need, is_same_origin
from perdure.server.routing import MAX_BODY_BYTES, Call, Routes, refusal_for
from perdure.server.ui import formats
from perdure.store.sql.survey import Survey

Form = ImmutableMultiDict[str, str]
ASSETS = {path.name: path.read_bytes() for path in (Path(__file__).parent / "static").iterdir()}
MOST_APPROVALS = 100
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# Browsers fold the segments "." and "..", however they are escaped. No name holds a tab.
_PAD = "\t"

_templates = Environment(
    loader=PackageLoader("perdure.server.ui"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= formats.FILTERS
_templates.globals |= {
    "edition": codec.digest(b"".join(ASSETS.values()))[:8],
    "FINISHED": FINISHED,
    "STOPPED": STOPPED,
    "RUN_STATUSES": RUN_STATUSES,
    "MOST_APPROVALS": MOST_APPROVALS,
}


class Done(Struct):
    """The answer to a form: what to tell the user, where to go, or a secret to show once."""

    message: str = ""
    go: str = ""
    secret: str = ""


def _own_path(request: Request) -> str:
    """Without the prefix, and without a leading slash."""
    values = {name: _segment(value) for name, value in request.path_params.items()}
    return str(request.scope["route"].path_format.format_map(values))[1:]


def _segment(value: object) -> str:
    return quote(f"{_PAD}{value}" if value in (".", "..") else str(value), safe="")


def root_of(request: Request) -> str:
    return "../" * request.scope["route"].path_format.count("/", 1) or "./"


def link(root: str, /, *segments: object, **query: Any) -> str:
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return "/".join([f"{root}ui", *map(_segment, segments)]) + (f"?{given}" if given else "")


def go_to(call: Call, *segments: object, message: str = "") -> Done:
    return Done(message, link(root_of(call.request), *segments))


def html(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    root = root_of(request)
    shared = {"root": root, "url": partial(link, root), "user": None}
    page = _templates.get_template(f"{template}.html").render(shared | values)
    return HTMLResponse(page.encode(errors="replace"), status, _HEADERS)


async def render(call: Call, template: str, /, **values: Any) -> Response:
    return html(
        call.request,
        template,
        user=call.key,
        signed_in=call.key is not LOCAL_USER,
        may_act=call.key.role in Need.ACT.value,
        may_administer=call.key.role in Need.ADMINISTER.value,
        open_approvals=len(await call.link.store.gates(None, None, MOST_APPROVALS)),
        **values,
    )


def paged(items: list[Any], size: int, page: int, *, from_end: bool = False) -> dict[str, Any]:
    """What a template needs to show one page of `items`. Page 0 is the first, or the last."""
    pages = max(-(-len(items) // size), 1)
    page = min(max(page or (pages if from_end else 1), 1), pages)
    rows = items[(page - 1) * size : page * size]
    return {"rows": rows, "page": page, "pages": pages, "total": len(items)}


async def read_form(call: Call, most: int = MAX_BODY_BYTES) -> Form:
    try:
        text = (await call.read(most)).decode()
        return Form(parse_qsl(text, keep_blank_values=True, max_num_fields=10_000))
    except ValueError as error:
        raise InvalidInput(f"the form cannot be read: {error}") from None


def survey(call: Call) -> Survey:
    """A server's store is always a database."""
    return cast(Survey, call.link.store)


def _refuse(request: Request, error: Exception) -> Response:
    status, refusal = refusal_for(error)
    if status != 401:
        return html(request, "error", status, status=status, detail=refusal.detail)
    back = _own_path(request) + (f"?{request.url.query}" if request.url.query else "")
    return RedirectResponse(f"{root_of(request)}sign-in?{urlencode({'next': back})}", 303)


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if request.method != "GET" and not is_same_origin(request):
                raise AccessDenied("a page of another site cannot act here")
            for name, value in request.path_params.items():
                request.path_params[name] = str(value).removeprefix(_PAD)
            try:
                return await handle(request)
            except (PerdureError, RequestValidationError) as error:
                if request.method != "GET" or "text/html" not in request.headers.get("accept", ""):
                    raise
                return _refuse(request, error)

        return guarded


class Pages(Routes):
    """A browser that is refused gets a page that says why, or the one to sign in."""

    def __init__(self) -> None:
        super().__init__("dashboard")
        self.router = APIRouter(route_class=_PageRoute, include_in_schema=False)
