"""A command's output: whole in the logs folder, and a bounded copy in the run's stream."""

import codecs
import os
from typing import IO
from urllib.parse import quote

from perdure.authoring.attempt import ActivityContext
from perdure.model import codec

HEAD_BYTES = 1024 * 1024
TAIL_BYTES = 64 * 1024
_PIECE_BYTES = 64 * 1024


def logs_folder() -> str:
    return os.path.abspath(os.environ.get("PERDURE_LOGS_DIR") or "logs")


def _file_name(name: str) -> str:
    """One that stays in its folder, and that no other name has, also where case is ignored."""
    safe = quote(name, safe="")
    if safe == name.lower() and not safe.startswith(".") and len(safe) <= 100:
        return safe
    return f"{safe.lstrip('.'):.100}~{codec.digest(name.encode()):.8}"


def run_folder(run_id: str) -> str:
    return os.path.join(logs_folder(), _file_name(run_id))


def log_path(run_id: str, step: str, attempt: int) -> str:
    return os.path.join(run_folder(run_id), f"{_file_name(step)}.{attempt}.log")


class LogCopy:
    """Copies the first `HEAD_BYTES` as they come and, at the end, the last `TAIL_BYTES`."""

    def __init__(self, attempt: ActivityContext, path: str, log: IO[bytes]) -> None:
        """`log` is open for reading, so it does not matter if the command deletes the file."""
        self._attempt = attempt
        self._path = path
        self._log = log
        self._start = self._copied = self._size()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def _size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _read(self, start: int, end: int) -> bytes:
        self._log.seek(start)
        return self._log.read(end - start)

    def _emit(self, text: str) -> None:
        attempt = self._attempt
        text = attempt.scrub(text)
        for start in range(0, len(text), _PIECE_BYTES):
            piece = text[start : start + _PIECE_BYTES]
            attempt.emit({"log": attempt.name, "attempt": attempt.attempt, "text": piece})

    def catch_up(self) -> None:
        end = min(self._size(), self._start + HEAD_BYTES)
        if end > self._copied:
            data = self._read(self._copied, end)
            if self._attempt.has_secrets:  # half a secret would not be recognised
                data = data[: data.rfind(b"\n") + 1]
            self._copied += len(data)
            self._emit(self._decoder.decode(data))

    def finish(self) -> None:
        self.catch_up()
        size = self._size()
        start = max(self._copied, size - TAIL_BYTES)
        if size > start:
            data, note = self._read(start, size), ""
            if start > self._copied:
                data = data.partition(b"\n")[2] if self._attempt.has_secrets else data
                left_out = size - len(data) - self._copied
                note = f"\n[{left_out:,} bytes truncated; the whole log is in {self._path}]\n"
            self._emit(note + self._decoder.decode(data, final=True))
