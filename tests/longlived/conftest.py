import pytest

from perdure import activity
from tests.remote.carriers import db_url, pytest_generate_tests, sqlite_url  # noqa: F401


class World:
    """`do(name)` is a step whose effects are listed here. It fails while `broken` has its name."""

    def __init__(self):
        self.done, self.tried, self.broken = [], [], set()

        async def do(name: str, detail: str = "") -> str:
            self.tried.append(name)
            if name in self.broken:
                raise ConnectionError(name)
            self.done.append(name)
            return f"{name}{len(self.done)}"

        self.do = activity(do)


@pytest.fixture
def world():
    return World()
