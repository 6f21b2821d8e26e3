"""`perdure worker`: serves runs until it is stopped."""

from typing import Any

import click

import perdure
from perdure.cli.importing import import_source
from perdure.cli.logs import configure_logging
from perdure.cli.options import PATH, age_option, duration_option, import_option, location, verb

_CAP = click.IntRange(min=1)


@verb()
@import_option
@click.option(
    "--pipelines",
    type=PATH,
    metavar="FOLDER_OR_FILE",
    multiple=True,
    help="Pipelines to serve. Repeatable. Default: $PERDURE_PIPELINES_DIR, then pipelines.",
)
@click.option(
    "--queue", "queues", metavar="NAME", multiple=True, help="Serve only this queue. Repeatable."
)
@click.option("--group", "group_id", metavar="NAME", help="Its consumer group, with Kafka.")
@click.option("--max-concurrent-workflows", type=_CAP, metavar="N", help="Runs in memory at once.")
@click.option("--max-concurrent-activities", type=_CAP, metavar="N", help="Steps running at once.")
@duration_option("--drain-timeout", help="How long running steps get at a stop.")
@duration_option("--poll-interval", help="The longest pause between looks for work.")
@age_option("--retention", help="Delete runs this long after they end. Default: never.")
@click.option("--metrics-port", type=click.IntRange(0, 65_535), help="Serve Prometheus there.")
@click.option("--metrics-host", metavar="ADDRESS", help="For that port. Default: 127.0.0.1.")
def worker(imports: tuple[str, ...], **options: Any) -> None:
    """Serve imported code, pipeline files and deployed specs until SIGINT or SIGTERM."""
    configure_logging(serving=True)
    serving = make_worker(**location(), **options)
    for source in imports:
        import_source(source)
    serving.run()


def make_worker(**options: Any) -> "perdure.Worker":
    return perdure.Worker(**{k: value for k, value in options.items() if value not in (None, ())})
