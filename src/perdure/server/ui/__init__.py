"""The dashboard: pages rendered here, and one script that keeps them fresh and sends forms."""

from perdure.server.ui import operating, overview, registry, run, runs, schedules, session

ROUTES = [page.routes for page in (session, overview, runs, run, registry, schedules, operating)]
