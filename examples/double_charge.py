"""Crash exploration finds a double charge, and finds none once the idempotency key is passed on.

    python examples/double_charge.py

The bank is an object in memory, so this runs offline.
"""

from functools import partial

from perdure import Workflow, activity, current_activity, workflow
from perdure.testing import CrashFailure, Environment, explore_crashes


class Bank:
    """Like a real provider, it ignores a request whose idempotency key it has seen."""

    def __init__(self) -> None:
        self.charges: dict[object, int] = {}

    def charge(self, cents: int, key: str | None = None) -> None:
        self.charges.setdefault(key or object(), cents)


bank = Bank()


@activity
async def charge(cents: int) -> None:
    bank.charge(cents)


@activity
async def charge_with_key(cents: int) -> None:
    bank.charge(cents, key=current_activity().idempotency_key)


@activity
async def ship(order_id: str) -> str:
    return f"parcel-{order_id}"


@workflow
async def careless_checkout(order_id: str, cents: int) -> str:
    await charge(cents)
    return await ship(order_id)


@workflow
async def careful_checkout(order_id: str, cents: int) -> str:
    await charge_with_key(cents)
    return await ship(order_id)


def is_charged_once(checkout: Workflow[..., str], env: Environment) -> None:
    bank.charges.clear()
    env.run_workflow(checkout, {"order_id": "A1", "cents": 4200})
    charged = list(bank.charges.values())
    assert charged == [4200], f"the customer was charged {charged}"


if __name__ == "__main__":
    for checkout in careless_checkout, careful_checkout:
        print(f"\n--- {checkout.name}")
        try:
            print(f"All {explore_crashes(partial(is_charged_once, checkout))} cases pass.")
        except CrashFailure as failure:
            print(failure)
