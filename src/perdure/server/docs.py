"""The OpenAPI document, and a page to read it that needs no CDN."""

from importlib.resources import files

from fastapi import Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, JSONResponse
from starlette.exceptions import HTTPException

from perdure.server.access import Need, bearer_or_password
from perdure.server.routing import Call, Routes

# A browser asks for the key as a password, since a link cannot carry a header.
routes = Routes("docs", bearer_or_password)
_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")


@routes.add("GET /openapi.json", Need.READ, include_in_schema=False)
async def openapi(call: Call) -> Response:
    # Relative to this document, since a proxy may have stripped a prefix.
    return JSONResponse(call.request.app.openapi() | {"servers": [{"url": "."}]})


@routes.add("GET /docs", Need.READ, include_in_schema=False)
async def docs_page(call: Call) -> Response:
    script, style, icon = (f"docs/{name}" for name in _ASSETS)
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Perdure API",
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
        swagger_ui_parameters={"validatorUrl": None},
    )


@routes.add("GET /docs/{name}", Need.READ, include_in_schema=False)
async def docs_asset(call: Call, name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404, "Not Found")
    return FileResponse(str(files("fastapi_offline") / "static" / name))
