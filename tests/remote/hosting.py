"""A real server in a process of its own, and librdkafka's mock of a Kafka cluster."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import time
from functools import cache
from http.client import HTTPConnection

from perdure import Client
from tests.support.servers import free_port

# The default suite has a share of the slower cases.
EVERYTHING = os.environ.get("PERDURE_TEST_REMOTE") == "all"
# Forked from a process that has done the imports, a server starts in a tenth of a second.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "perdure.server.running", "perdure.server.bridge"])


@cache
def kafka_brokers():
    """Through the C API, since no setting removes the 3 seconds that a new group waits."""
    from confluent_kafka import cimpl

    library, pointer = ctypes.CDLL(cimpl.__file__), ctypes.c_void_p
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = pointer
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    handle = pointer(library.rd_kafka_new(0, None, None, ctypes.c_size_t(0)))
    cluster = pointer(library.rd_kafka_mock_cluster_new(handle, 1))
    library.rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0)
    return library.rd_kafka_mock_cluster_bootstraps(cluster).decode()


class Server:
    """It has no worker, and none of the tests' workflows."""

    def __init__(self, database_url, folder, carrier="http", env=None):
        self.database_url = database_url
        self.brokers = kafka_brokers() if carrier == "kafka" else None
        self.prefix = f"test-{os.urandom(4).hex()}"
        self.log = folder / "server.log"
        self.env = {"PERDURE_KAFKA_PREFIX": self.prefix} | (env or {})
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        self.keys = self.start(["worker", "client", "viewer", "admin"])
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, roles=()):
        keys, sender = _FORKS.Pipe(duplex=False)
        place = self.database_url, self.brokers, self._port, self.log
        arguments = *place, os.environ | self.env, roles, sender
        self.process = _FORKS.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        sender.close()
        while not self._is_up():
            assert self.process.is_alive(), self.log.read_text()
            time.sleep(0.005)
        with keys:
            return keys.recv()

    def _is_up(self):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def kill(self):
        self.process.kill()
        self.process.join()

    def access(self, role):
        """The arguments of a `Client` or `Worker` with the key of that role, or with that key."""
        return {"server_url": self.url, "api_key": self.keys.get(role, role)}


def _serve(database_url, brokers, port, log, env, roles, keys):
    from perdure.server import create_app
    from perdure.server.running import serve

    os.environ.clear()
    os.environ.update(env)
    logging.basicConfig(filename=log, level="INFO")

    async def main():
        async with Client(database_url) as client:
            keys.send({role: await client.create_key(role, role) for role in roles})
            await serve(create_app(database_url, kafka=brokers), "127.0.0.1", port, print)

    asyncio.run(main())
