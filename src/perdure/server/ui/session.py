"""Signing in and out, and the static files.

The cookie is set from the top of the server, and so by default covers its prefix and no more.
"""

import mimetypes
import re
from contextlib import suppress
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from perdure.model.errors import AccessDenied, InvalidInput
from perdure.server.access import Need, cookie_name, credential
from perdure.server.routing import Call, admit, json_response
from perdure.server.sessions import SESSION_SECONDS, Session
from perdure.server.ui.pages import ASSETS, Done, Pages, html, read_form

routes = Pages()


def _own_page(wanted: str) -> str:
    return wanted if re.fullmatch(r"docs|ui([/?][!-~]*)?", wanted) else "ui"


def _with_cookie(call: Call, response: Response, session: str) -> Response:
    request = call.request
    response.set_cookie(
        cookie_name(request),
        session,
        max_age=SESSION_SECONDS if session else 0,
        path=None,
        secure=request.headers.get("origin", request.url.scheme).startswith("https"),
        httponly=True,
        samesite="lax",
    )
    return response


@routes.add("GET /", Need.NOTHING)
async def home(call: Call) -> Response:
    return RedirectResponse("ui", 303)


@routes.add("GET /ui/static/{name}", Need.NOTHING)
async def static_file(call: Call, name: str) -> Response:
    if name not in ASSETS:
        raise HTTPException(404, "Not Found")
    headers = {"Cache-Control": "max-age=86400"}  # links carry a digest of the content
    return Response(ASSETS[name], headers=headers, media_type=mimetypes.guess_type(name)[0])


@routes.add("GET /sign-in", Need.NOTHING)
async def sign_in_page(call: Call, back: Annotated[str, Query(alias="next")] = "ui") -> Response:
    with suppress(AccessDenied):
        await admit(call.request, Need.READ, credential(call.request))
        return RedirectResponse(_own_page(back), 303)
    with suppress(AccessDenied):  # a cookie from another database, where no key is needed
        await admit(call.request, Need.READ, None)
        return _with_cookie(call, RedirectResponse(_own_page(back), 303), "")
    return html(call.request, "sign_in", back=_own_page(back))


@routes.add("POST /sign-in", Need.NOTHING)
async def sign_in(call: Call) -> Response:
    form = await read_form(call, most=1 << 20)
    if not (secret := form.get("key", "").strip()):
        raise InvalidInput("give an API key")
    key = (await admit(call.request, Need.READ, secret)).key
    session = Session.begin(key, secret, call.link.store.now())
    return _with_cookie(call, json_response(Done(go=_own_page(form.get("next", "")))), session)


@routes.add("POST /sign-out", Need.NOTHING)
async def sign_out(call: Call) -> Response:
    return _with_cookie(call, json_response(Done(go="sign-in")), "")
