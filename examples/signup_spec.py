"""A spec that is deployed once. Its tasks are in signup_tasks.py, which only a worker imports.

perdure worker --import-workflows examples/signup_tasks.py &
perdure deploy examples/signup_spec.py
perdure start signup --input '{"email": "ada@example.com", "seats": 3}' --wait
perdure list --where email=ada@example.com
"""

from perdure import SpecBuilder

spec = SpecBuilder("signup", "Opens an account, and asks sales about a large one.")
email = spec.input("email", str, searchable=True)
seats = spec.input("seats", int, default=1)

with spec.if_(seats > 100):
    decision = spec.approval("sales", "Open " + seats.text() + " seats for " + email + "?")
    with spec.if_(~decision["approved"]):
        spec.fail("declined", decision["comment"])

account = spec.task("open_account", email, seats, retries=3, retry_delay=1)
with spec.on_error(account, "invalid-email") as error:
    spec.fail("declined", error["message"])

spec.output({"account": account["id"], "cents": account["cents_per_seat"] * seats})
