"""Counts for metrics. They read indexes only, and nothing of finished runs."""

from perdure.model.operating import Census, QueueLoad
from perdure.model.status import UNFINISHED, Status
from perdure.store.sql.claims import Claims
from perdure.store.sql.dialect import Session

_BY_STATUS = (
    "SELECT status, COUNT(*) FROM perdure_runs {by[status]} WHERE status {in} GROUP BY status"
)
# The runs that wait in one place are of one queue, so any of them tells which.
_BY_QUEUE = (
    "SELECT queue, SUM(depth), MIN(oldest) FROM (SELECT depth, oldest, "
    "(SELECT queue FROM perdure_lanes WHERE id = "
    "(SELECT lane FROM perdure_runs {by[ready]} WHERE ready = g.ready LIMIT 1)) AS queue "
    "FROM (SELECT ready, COUNT(*) AS depth, MIN(due_at) AS oldest FROM perdure_runs {by[ready]} "
    "WHERE ready IS NOT NULL AND due_at <= ? GROUP BY ready) g) q GROUP BY queue"
)


class Counting(Claims):
    async def census(self) -> Census:
        workers = sum(peer.alive and not peer.holds_one_task for peer in await self.peers())

        async def read(session: Session) -> Census:
            census = Census(self.now(), [], dict.fromkeys(UNFINISHED, 0), workers)
            for queue, depth, oldest in await session.fetch(_BY_QUEUE, census.at):
                if queue is not None:  # else its runs were taken meanwhile
                    census.queues.append(QueueLoad(queue, int(depth), oldest))
            for status, count in await session.fetch(_BY_STATUS, list(map(str, UNFINISHED))):
                census.unfinished[Status(status)] = count
            return census

        return await self._read(read)
