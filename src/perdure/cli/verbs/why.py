"""The verb that explains a run."""

from perdure.cli.options import json_option, run_argument, verb
from perdure.cli.output import printable, show, show_json
from perdure.cli.session import with_client


@verb()
@run_argument
@json_option
def why(run_id: str, as_json: bool) -> None:
    """Say what a run is doing or waiting for."""
    answer = with_client(lambda client: client.why(run_id))
    if as_json:
        show_json({"why": answer})
    else:
        show(printable(answer))
