"""The client's call that deletes old runs."""

from perdure.client.base import ClientBase
from perdure.model.operating import Pruned
from perdure.model.times import Duration, to_seconds


class Pruning(ClientBase):
    async def prune(self, older_than: Duration, *, dry_run: bool = False) -> Pruned:
        """Delete the runs that ended more than `older_than` ago, with all that they stored.

        A run goes together with its parent and children, once all of them are that old.
        """
        from perdure.worker.retention import prune

        seconds = to_seconds("older_than", older_than)
        return await prune((await self._open()).store, seconds, dry_run)
