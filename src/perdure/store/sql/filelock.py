"""A lock on a file, which the operating system drops when its process dies."""

import os
import sys
import time
from weakref import WeakSet

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, wait: bool) -> bool:
        while True:
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            except PermissionError:
                if not wait:
                    return False
                time.sleep(0.001)
            else:
                return True

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, wait: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


class FileLock:
    def __init__(self, path: str, *, create: bool = True) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o666)
        _open_locks.add(self)

    def acquire(self, *, wait: bool = True) -> bool:
        return _lock(self._descriptor, wait)

    def release(self) -> None:
        _unlock(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def held_since_touched(path: str) -> int | None:
    """When the file was last touched, if some process holds its lock."""
    try:
        probe = FileLock(path, create=False)
        try:
            return None if probe.acquire(wait=False) else os.stat(path).st_mtime_ns // 1000
        finally:
            probe.close()
    except FileNotFoundError:
        return None


def touch(path: str) -> bool:
    try:
        now = time.time_ns()
        os.utime(path, ns=(now, now))
    except FileNotFoundError:
        return False
    return True


_open_locks: WeakSet[FileLock] = WeakSet()


def _close_inherited() -> None:
    # A forked child would otherwise keep its dead parent's locks alive.
    for lock in list(_open_locks):
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
