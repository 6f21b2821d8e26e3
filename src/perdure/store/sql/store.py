"""The store on a SQL database."""

from perdure.store.sql.claims import Claims
from perdure.store.sql.queries import Queries


class SqlStore(Claims, Queries):
    """The worker's transactions and the client's, over one set of connections."""
