"""Real Perdure servers on loopback: in a process of their own, or in the test's event loop."""

import re

from perdure.server import create_app
from perdure.server.running import listening
from tests.support.waiting import eventually


async def start_server(processes, db_url, *arguments, port=0, env=None):
    """The process of `perdure server ARGUMENTS`, with `url` and `port`, once it is serving."""
    command = "-P", "-m", "perdure", "--db", db_url, "server", "--port", port, *arguments
    process = processes.start(*command, env=env)

    def address():
        log = process.log.read_text()
        assert process.poll() is None, log
        return re.search(r"serving on http://\S+:(\d+)\n", log)

    process.port = int((await eventually(address))[1])
    process.url = f"http://127.0.0.1:{process.port}"
    return process


def local_server(db_url, port=0, **options):
    """`async with local_server(db_url) as url`. It takes the options of `create_app`."""
    return listening(create_app(db_url, **{"trust_local": True, **options}), "127.0.0.1", port)
