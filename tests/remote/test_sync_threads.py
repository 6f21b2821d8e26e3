"""How calls cross from a `SyncClient`'s callers to its loop."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import PerdureError, RunNotFound, SyncClient, activity, workflow


def test_each_of_many_threads_gets_its_own_answers(sqlite_url):
    @activity
    async def double(x: int) -> int:
        return 2 * x

    with SyncClient(sqlite_url, auto_start_worker=True) as client, ThreadPoolExecutor(32) as pool:
        results = pool.map(lambda x: client.run_workflow(double, {"x": x}), range(300))
        assert list(results) == list(range(0, 600, 2))


def test_an_interrupt_ends_the_wait_and_leaves_the_run_and_the_client_alone(sqlite_url):
    caller, interrupted = threading.get_ident(), threading.Event()

    @activity
    def interrupt() -> bool:
        while not interrupted.wait(0.01):  # one that comes just before a wait does not end it
            signal.pthread_kill(caller, signal.SIGINT)
        return True

    def raise_once(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, raise_once)
    try:
        with SyncClient(sqlite_url, auto_start_worker=True) as client:
            with pytest.raises(KeyboardInterrupt):
                client.run_workflow(interrupt, run_id="r")
            interrupted.set()
            assert client.get_workflow_result("r") is True
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)


@pytest.fixture
def counting():
    @workflow
    async def counting(ctx, count: int) -> None:
        for number in range(count):
            ctx.emit(number)
        await ctx.wait_for_signal("end")

    return counting


@pytest.mark.parametrize("count", [1, 64, 65, 300])
def test_a_stream_gives_each_item_while_its_run_goes_on(sqlite_url, counting, count):
    with SyncClient(sqlite_url, auto_start_worker=True) as client:
        run_id = client.start_workflow(counting, {"count": count})
        items = client.stream_workflow(run_id)
        assert [next(items).value for _ in range(count)] == list(range(count))
        client.signal_workflow(run_id, "end")
        assert list(items) == []
        with pytest.raises(RunNotFound):
            list(client.stream_workflow("none"))


def test_a_stream_that_outlives_its_client_does_not_pass_for_complete(sqlite_url, counting):
    with SyncClient(sqlite_url, auto_start_worker=True) as client:
        items = client.stream_workflow(client.start_workflow(counting, {"count": 300}))
        next(items)
    with pytest.raises(PerdureError, match="closed"):
        list(items)
