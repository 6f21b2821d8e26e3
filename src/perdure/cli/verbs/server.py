"""`perdure server`: the REST API and the dashboard, beside a worker."""

import asyncio
import gc
import os
import shlex
import sys
from typing import Any

import click

from perdure import InvalidInput
from perdure.cli.importing import import_source
from perdure.cli.logs import configure_logging
from perdure.cli.options import location, verb
from perdure.cli.output import note, show
from perdure.cli.verbs.worker import make_worker, worker
from perdure.model.extras import needs_extra
from perdure.store.url import default_database


@verb()
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs keys."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65_535),
    default=8080,
    show_default=True,
    help="0 picks a free one.",
)
@click.option("--reload", is_flag=True, help="Start again when a Python file changes.")
@click.option("--no-worker", is_flag=True, help="Leave runs and schedules to other workers.")
@click.option("--kafka", metavar="BROKERS", help="Carry remote workers' tasks through Kafka.")
def server(
    host: str,
    port: int,
    reload: bool,
    no_worker: bool,
    kafka: str | None,
    imports: tuple[str, ...],
    **options: Any,
) -> None:
    """Serve the REST API and the dashboard, and runs too, until SIGINT or SIGTERM."""
    configure_logging(serving=True)
    database_url, *remote = location().values()
    if any(remote):
        raise InvalidInput("a server uses a database, and not another server; give --db")
    from perdure.server import create_app, running

    gc.freeze()  # or each full collection stalls a request to look through the web framework
    if reload:
        _run_and_reload(imports)
        return
    database_url = database_url or default_database()
    if no_worker and (options["retention"], options["metrics_port"]) != (None, None):
        raise InvalidInput("--retention and --metrics-port need a worker; leave out --no-worker")
    own = None if no_worker else make_worker(database_url=database_url, **options)
    for source in imports:
        import_source(source)
    app = create_app(database_url, worker=own, kafka=kafka, trust_local=running.is_loopback(host))
    asyncio.run(running.serve(app, host, port, _show_first_key))


server.params += [option for option in worker.params if option.expose_value]


def _show_first_key(key: str) -> None:
    note("Every request to this address needs a key. Keep this admin key; it is shown only now:")
    show(key)


def _run_and_reload(imports: tuple[str, ...]) -> None:
    with needs_extra("server"):
        import watchfiles

    words = [word for word in sys.argv[1:] if word != "--reload"]
    folders = [os.path.dirname(os.path.abspath(s)) for s in imports if os.path.isfile(s)]
    watchfiles.run_process(
        *{os.getcwd(), *folders},
        target=shlex.join([sys.executable, "-P", "-m", "perdure", *words]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
    )
