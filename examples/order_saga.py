"""An order that reserves, charges and ships, and is undone if finance says no or shipping fails.

    perdure run examples/order_saga.py:order --run-id A1 \\
        --input '{"order_id": "A1", "cents": 250000, "address": "1 Quay Road"}'

Above $1,000 it waits, and you can stop it meanwhile. In another terminal:

    perdure approvals
    perdure approve A1 --reject --comment "over budget"

The warehouse, the bank and the carrier are stood in for by files in the folder `order-ledger`.
"""

from datetime import timedelta
from pathlib import Path

from perdure import (
    BusinessError,
    RetryPolicy,
    WorkflowContext,
    activity,
    current_activity,
    workflow,
)

APPROVAL_ABOVE_CENTS = 100_000


def book(entry: str) -> str:
    """A call to a service that takes an idempotency key: a repeat has no second effect."""
    key, ledger = current_activity().idempotency_key, Path("order-ledger")
    ledger.mkdir(exist_ok=True)
    (ledger / key).write_text(entry, encoding="utf-8")
    return key


@activity(retry_policy=RetryPolicy())
def reserve(order_id: str) -> None:
    book(f"reserve {order_id}")


@activity
def release(order_id: str) -> None:
    book(f"release {order_id}")


@activity(retry_policy=RetryPolicy())
def charge(order_id: str, cents: int) -> None:
    book(f"charge {order_id} {cents}")


@activity
def refund(order_id: str, cents: int) -> None:
    """Like a real provider's refund by order id, this must be harmless if no charge was made."""
    book(f"refund {order_id} {cents}")


@activity(retry_policy=RetryPolicy())
def ship(order_id: str, address: str) -> str:
    if not address.strip():
        raise BusinessError("Undeliverable", "the address is empty")
    return book(f"ship {order_id}")


@workflow(searchable=["order_id"])
async def order(ctx: WorkflowContext, order_id: str, cents: int, address: str) -> str:
    """Returns the tracking number."""
    async with ctx.saga() as saga:
        # Each undo comes before its step, since a cancel can cut a step off after its effect.
        saga.on_failure(release, order_id)
        await reserve(order_id)
        if cents > APPROVAL_ABOVE_CENTS:
            decision = await ctx.wait_for_approval(
                "finance", timedelta(days=3), message=f"Order {order_id}: ${cents / 100:,.2f}"
            )
            if not decision:
                why = "nobody answered" if decision.timed_out else decision.comment or "rejected"
                raise BusinessError("NotApproved", why, {"by": decision.by})
        saga.on_failure(refund, order_id, cents)
        await charge(order_id, cents)
        return await ship(order_id, address)
