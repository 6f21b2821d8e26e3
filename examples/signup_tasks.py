"""The task of signup_spec.py."""

from dataclasses import dataclass

from perdure import BusinessError, activity, current_activity


@dataclass
class Account:
    id: str
    cents_per_seat: int


@activity
async def open_account(email: str, seats: int) -> Account:
    if "@" not in email:
        raise BusinessError("invalid-email", f"{email} is not an address")
    # The key stays the same across retries, so a second attempt names the same account.
    return Account(f"acct-{current_activity().idempotency_key[:8]}", 900 if seats < 10 else 700)
