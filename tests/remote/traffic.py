from collections import Counter
from itertools import count

from perdure.store.remote.carrier import Carrier
from perdure.store.remote.http import HttpStore
from tests.support.waiting import eventually


class Traffic:
    """Counts this process's calls by the way that they went. A worker starts only once it is in its
    Kafka group, since a short test would be over by HTTP before that."""

    def __init__(self, monkeypatch, *, own_groups=False):
        self.by_kafka, self.by_http = Counter(), Counter()
        call, join, numbers = Carrier.call, HttpStore.join_group, count()

        async def counted(carrier, name, arguments):
            result = await call(carrier, name, arguments)
            (self.by_kafka if result else self.by_http)[name] += 1
            return result

        async def joined(store, group_id):
            # The mock takes seconds to let a second member into a group.
            await join(store, f"{group_id}{next(numbers)}" if own_groups else group_id)
            if store._carrier is not None:
                await eventually(lambda: store._carrier._wire.partitions)

        monkeypatch.setattr(Carrier, "call", counted)
        monkeypatch.setattr(HttpStore, "join_group", joined)
        if own_groups:  # a new topic's first answer can be slow, and HTTP would then take over
            monkeypatch.setattr("perdure.store.remote.carrier._REPLY_SECONDS", 30)
