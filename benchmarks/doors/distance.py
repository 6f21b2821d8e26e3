"""A proxy on loopback that puts a database 2 ms away, and counts the round trips to it."""

import socket
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

DELAY_SECONDS = 0.002


def serve(ready, port, database_port, round_trips):
    with socket.create_server(("127.0.0.1", port)) as listener:
        ready.set()
        while True:
            near, _ = listener.accept()
            far = socket.create_connection(("127.0.0.1", database_port))
            Connection(near, far, round_trips)


def _chunks(source):
    with suppress(OSError):
        while chunk := source.recv(1 << 20):
            yield chunk


class Connection:
    """Requests pass at once, and answers bear the whole delay."""

    def __init__(self, near, far, round_trips):
        self.near, self.far, self.round_trips = near, far, round_trips
        self.answers, self.is_asking = SimpleQueue(), False
        for end in near, far:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for part in self.pass_requests, self.hold_answers, self.pass_answers:
            Thread(target=part, daemon=True).start()

    def pass_requests(self):
        with suppress(OSError):
            for chunk in _chunks(self.near):
                self.is_asking = True
                self.far.sendall(chunk)
            self.far.shutdown(socket.SHUT_WR)

    def hold_answers(self):
        for chunk in _chunks(self.far):
            self.answers.put((time.monotonic() + DELAY_SECONDS, chunk))
            if self.is_asking:
                self.is_asking = False
                with self.round_trips.get_lock():
                    self.round_trips.value += 1
        self.answers.put(None)

    def pass_answers(self):
        with self.near, self.far, suppress(OSError):
            for due, chunk in iter(self.answers.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                self.near.sendall(chunk)
