"""The server: REST API, the store for remote clients and workers, and the dashboard."""

from perdure.model.extras import needs_extra

with needs_extra("server"):
    from perdure.server.app import create_app

__all__ = ["create_app"]
