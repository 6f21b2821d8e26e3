"""The server's metrics, for Prometheus."""

from fastapi import Response

from perdure.observing.metrics import MEDIA_TYPE
from perdure.server.access import Need
from perdure.server.routing import Call, Routes

routes = Routes("operating")


@routes.add("GET /metrics", Need.READ)
async def metrics(call: Call) -> Response:
    """In Prometheus's text format."""
    return Response(await call.request.app.state.metrics.render(), media_type=MEDIA_TYPE)
