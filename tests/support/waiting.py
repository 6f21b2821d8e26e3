import asyncio
import inspect
import time


async def eventually(condition, timeout=30):
    """Wait until `condition()`, sync or async, is true, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"not true after {timeout}s: {condition}"
        await asyncio.sleep(0.01)


async def reaches(client, run_id, status, timeout=30):
    """Wait until the run has the status, and return all about it."""

    async def arrived():
        found = await client.get_workflow_status(run_id)
        return found if found.status == status else None

    return await eventually(arrived, timeout)
