"""The store on a SQL database."""

from perdure.store.sql.admission import Admissions
from perdure.store.sql.catalogue import Catalogue
from perdure.store.sql.census import Counting
from perdure.store.sql.inspecting import Inspecting
from perdure.store.sql.keyring import Keyring
from perdure.store.sql.pruning import Pruning
from perdure.store.sql.queries import Queries
from perdure.store.sql.scheduling import Scheduling
from perdure.store.sql.survey import Survey


class SqlStore(
    Admissions, Catalogue, Inspecting, Counting, Keyring, Pruning, Scheduling, Survey, Queries
):
    """The worker's transactions and the client's, over one set of connections."""
