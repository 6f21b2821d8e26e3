"""`perdure keys`: who may use a server."""

import click

from perdure import Client
from perdure.cli.options import json_option, location_options, verb
from perdure.cli.output import note, printable, show, show_list
from perdure.cli.session import with_client
from perdure.model.keys import Role
from perdure.model.views import KeyInfo


@verb()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice([role.value for role in Role], case_sensitive=False),
    default=Role.CLIENT.value,
    show_default=True,
    help="A viewer reads, a client also controls runs, a worker serves them, an admin does all.",
)
@click.option("--queue", "queues", metavar="NAME", multiple=True, help="Limits a worker's key.")
def create(name: str, role: str, queues: tuple[str, ...]) -> None:
    """Make a key, and print it this once."""
    show(with_client(lambda c: c.create_key(name, role, queues=queues or None), create=True))
    note("Keep this key now: only its hash is stored.")


@verb("list")
@json_option
def list_keys(as_json: bool) -> None:
    """List the keys, without their secrets."""
    show_list(with_client(Client.list_keys), as_json, _columns, "No keys.")


def _columns(key: KeyInfo) -> dict[str, object]:
    return {
        "NAME": key.name,
        "ROLE": key.role,
        "QUEUES": ", ".join(key.queues or ()),
        "CREATED": key.created_at,
        "REVOKED": key.revoked_at,
    }


@verb()
@click.argument("name")
def revoke(name: str) -> None:
    """Revoke a key. Every server refuses it within a second."""
    with_client(lambda client: client.revoke_key(name))
    show(printable(f"Revoked the key {name}."))


@click.group(commands=[create, list_keys, revoke])
@location_options
def keys() -> None:
    """Create, list and revoke API keys."""
