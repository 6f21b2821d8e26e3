"""The store as a key may use it. A key is no write access to the database: each call has a rule."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from perdure.model import codec
from perdure.model.errors import AccessDenied, InvalidInput
from perdure.model.flow import Limits
from perdure.model.history import History, load_metadata
from perdure.model.journal import decode_entries, encode_entries
from perdure.model.keys import KeyRecord, Role
from perdure.model.lanes import Lane
from perdure.model.masking import MASK, Metadata
from perdure.model.operating import Bookmark, Census, Swept
from perdure.model.records import (
    Admission,
    Claim,
    DefinitionInfo,
    Firing,
    Offer,
    Outlook,
    Peer,
    Progress,
    RunRecord,
    SpecRecord,
    StreamPage,
    Wanted,
)
from perdure.model.redacting import mask_start, redact, redact_value, with_secrets
from perdure.model.schedules import ScheduleSpec, StoredSchedule
from perdure.model.times import SECOND
from perdure.model.writes import DONE, Outcome, Send, Turn, Verdict, Write
from perdure.server.access import Need, require
from perdure.server.vetting import Vetting
from perdure.specs.checks import require_sound
from perdure.specs.definition import define
from perdure.specs.model import Spec
from perdure.store.link import Link
from perdure.store.remote.protocol import method
from perdure.worker.retention import remove_logs

_LONGEST_LEASE = 600 * SECOND
_READS = "get_run list_runs held_up gates read_stream voided skips first_entry progress"
_NO_ONES_TOKEN = -1
_WORK = "register heartbeat poll claim admit fire specs_in_use held reload release reap retire"
# Those that any key may call decide by its role, below.
RULES = {
    **dict.fromkeys([*_READS.split(), "schedules", "full_limits"], Need.READ),
    **dict.fromkeys(_WORK.split(), Need.WORK),
    **dict.fromkeys(["pause_schedule", "trigger_schedule", "delete_schedule"], Need.ACT),
    **dict.fromkeys(["backfill", "start_debounced"], Need.ACT),
    **dict.fromkeys(["keys", "add_key", "revoke_key", "unfinished"], Need.ADMINISTER),
    **dict.fromkeys(["peers", "limits", "get_spec", "read_journal", "commit"], Need.ANY_KEY),
    **dict.fromkeys(["definitions", "put_schedules", "set_limits", "put_spec"], Need.ANY_KEY),
    "census": Need.ANY_KEY,
    "prune": Need.ADMINISTER,
}


async def serve(link: Link, key: KeyRecord, name: str, data: bytes) -> Any:
    """One call, from its encoded arguments."""
    require(key, RULES[name])
    try:
        arguments = method(name).arguments.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"the arguments of {name}: {error}") from None
    own = getattr(Gateway, name, None)
    if own is None:
        return await getattr(link.store, name)(*arguments)
    return await own(Gateway(link, key), *arguments)


class Gateway:
    """The calls that need more than a role."""

    def __init__(self, link: Link, key: KeyRecord) -> None:
        self._link = link
        self._store = link.store
        self._key = key
        self._vet = Vetting(link.store, key)

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        """Through the server's own batcher, so that all who call share its commits."""
        stored: list[Write] = []
        for write in writes:
            await self._vet.write(write)
            if type(write) is Send:  # the caller may be repeating a signal whose id it made up
                write = replace(write, fresh=False)
            elif type(write) is Turn and write.new is None:
                is_own = await self._vet.may_hold(write.run_id, write.token)
                write = write if is_own else replace(write, token=_NO_ONES_TOKEN)
            stored.append(write)
        results: list[Any] = []
        done: asyncio.Future[None] = self._link.loop.create_future()

        def collect(result: Verdict | Exception) -> None:
            results.append(result)
            if len(results) == len(writes) and not done.done():
                done.set_result(None)

        for write in stored:
            self._link.batcher.submit(write, collect)
        if writes:
            await done
        for write, result in zip(writes, results, strict=True):
            if isinstance(result, Exception):
                raise result
            if result.outcome is Outcome.REPEATED and type(write) is Send and write.fresh:
                result.outcome = DONE
        return results

    async def start_debounced(self, start: Turn) -> str:
        self._vet.start(start)
        return await self._store.start_debounced(start)

    # Reading

    async def _secrets(self, run_id: str) -> Metadata | None:
        first = await self._store.first_entry(run_id)
        return load_metadata(History(decode_entries(first[1])).created) if first else None

    async def _redacted(self, run_id: str, journal: bytes) -> bytes:
        try:
            if not journal or (secrets := await self._secrets(run_id)) is None:
                return b""
            if self._key.role is Role.VIEWER:
                return redact(journal, with_secrets(secrets, journal))
            return redact(journal, secrets, keep_answers=True)
        except ValueError:
            return b"damaged, and withheld since its secrets cannot be told apart\n"

    async def read_journal(
        self, run_id: str, seq: int | None
    ) -> tuple[RunRecord, bytes, int] | None:
        found = await self._store.read_journal(run_id, seq)
        if found is None or self._key.role is Role.ADMIN:
            return found
        run, journal, end = found
        if self._key.role is Role.WORKER:  # to answer a query
            await self._vet.lane(run.lane)
            return found
        return run, await self._redacted(run_id, journal), end

    async def read_stream(self, run_id: str, after: int) -> StreamPage | None:
        page = await self._store.read_stream(run_id, after)
        if page is None or not page.chunks or self._key.role is not Role.VIEWER:
            return page
        if (secrets := await self._secrets(run_id)) is None:
            return None
        for chunk in page.chunks:
            if chunk.value and (hidden := with_secrets(secrets, chunk.value)):
                chunk.value = redact_value(chunk.value, hidden)
        return page

    async def first_entry(self, run_id: str) -> tuple[Lane, bytes] | None:
        require(self._key, Need.ACT)
        if (first := await self._store.first_entry(run_id)) is None:
            return None
        created = History(decode_entries(first[1])).created
        mask_start(created, load_metadata(created))
        if created.call is not None:  # its input is another run's business
            created.input = msgspec.Raw(b"{}")
        return first[0], encode_entries([created])

    async def progress(self, run_ids: Sequence[str]) -> Progress:
        progress = await self._store.progress(run_ids) if run_ids else Progress([], [])
        for stop in progress.stopped:
            stop.tail = stop.tail[stop.tail.rfind(b"\n", 0, -1) + 1 :]
            if self._key.role is Role.VIEWER:
                stop.tail = await self._redacted(stop.run_id, stop.tail)
        return progress

    async def schedules(self, schedule_id: str | None) -> list[StoredSchedule]:
        found = await self._store.schedules(schedule_id)
        for spec in (stored.spec for stored in found):
            metadata = Metadata(codec.load(spec.metadata.encode(), strict=False))
            spec.metadata = codec.dump(metadata.masked()).decode()
            data = msgspec.json.decode(spec.input) | dict.fromkeys(spec.masked, MASK)
            shown = redact_value(msgspec.json.encode(data), metadata)
            if self._key.role is Role.VIEWER:
                shown = redact_value(shown, with_secrets(Metadata(), shown))
            spec.input = shown.decode()
        return found

    async def keys(self) -> list[KeyRecord]:
        return [replace(key, hash="") for key in await self._store.keys()]

    async def census(self) -> Census:
        census, allowed = await self._store.census(), self._key.queues
        census.queues = [q for q in census.queues if allowed is None or q.queue in allowed]
        return census

    async def prune(self, before: int, after: Bookmark, dry_run: bool) -> Swept:
        swept = await self._store.prune(before, after, dry_run)
        await remove_logs([] if dry_run else swept.run_ids)
        return swept

    # Declaring

    async def put_schedules(self, specs: Sequence[ScheduleSpec], replacing: Sequence[str]) -> None:
        if self._key.role is not Role.WORKER:
            require(self._key, Need.ADMINISTER if replacing else Need.ACT)
        else:
            replacing = [name for name in replacing if await self._vet.may_define(name)]
            specs = [spec for spec in specs if await self._vet.may_declare(spec)]
        await self._store.put_schedules(specs, replacing)

    async def set_limits(self, limits: dict[str, Limits | None]) -> None:
        if self._key.role is not Role.WORKER:
            require(self._key, Need.ADMINISTER)
        elif any(scope.startswith("queue ") for scope in limits):
            raise AccessDenied("a worker's key cannot limit a queue")
        else:
            limits = {
                s: v for s, v in limits.items() if await self._vet.may_define(s.partition(" ")[2])
            }
        await self._store.set_limits(limits)

    async def put_spec(self, record: SpecRecord, _: DefinitionInfo) -> None:
        """Checked again here. A key never makes other workers run a command."""
        require(self._key, Need.WORK if record.from_file else Need.ACT)
        try:
            spec = Spec.decode(record.body)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidInput(f"the spec cannot be read: {error}") from None
        require_sound(spec)
        if spec.has_shell and not record.from_file:
            raise InvalidInput("a deployed spec cannot run commands")
        info = define(spec, from_file=record.from_file).info
        if await self._vet.may_define(spec.name, info.queue):
            body = spec.encode().decode()
            checked = replace(
                record, name=spec.name, version=info.version, body=body, trusted=False
            )
            await self._store.put_spec(checked, info)

    # Working

    async def register(self, peer: Peer, definitions: Sequence[DefinitionInfo]) -> None:
        self._vet.worker(peer.worker_id)
        if peer.lease > _LONGEST_LEASE:  # for that long, a revoked key would keep its runs
            raise InvalidInput("a remote worker's PERDURE_LEASE_SECONDS can be at most 600")
        own = [info for info in definitions if await self._vet.may_define(info.name, info.queue)]
        await self._store.register(
            replace(peer, remote=True, offer=self._vet.offer(peer.offer)), own
        )

    async def heartbeat(self, worker_id: str) -> bool:
        return await self._store.heartbeat(self._vet.worker(worker_id))

    async def poll(self, worker_id: str, offer: Offer) -> Outlook:
        outlook = await self._store.poll(self._vet.worker(worker_id), self._vet.offer(offer))
        outlook.backlogs = [b for b in outlook.backlogs if await self._vet.may_claim(b.lane)]
        return outlook

    async def claim(self, worker_id: str, wanted: Wanted) -> list[Claim]:
        await self._vet.wanted(wanted)
        return self._vet.taken(await self._store.claim(self._vet.worker(worker_id), wanted))

    async def admit(self, worker_id: str, wanted: Wanted) -> Admission:
        await self._vet.wanted(wanted)
        admission = await self._store.admit(self._vet.worker(worker_id), wanted)
        self._vet.taken(admission.claims)
        return admission

    async def admit_apart(self, holders: Sequence[Peer], wanted: Wanted) -> Admission:
        await self._vet.wanted(wanted)
        admission = await self._store.admit_apart(holders, wanted)
        self._vet.taken(admission.claims)
        return admission

    async def fire(self, worker_id: str, firing: Firing) -> list[Claim]:
        firing.offer = self._vet.offer(firing.offer)
        firing.room = {kind: firing.room.get(kind, 0) for kind in ("workflow", "activity")}
        return self._vet.taken(await self._store.fire(self._vet.worker(worker_id), firing))

    async def held(self, worker_id: str) -> dict[str, int]:
        return await self._store.held(self._vet.worker(worker_id))

    async def reload(self, run_id: str, token: int) -> Claim | None:
        is_own = await self._vet.may_hold(run_id, token)
        return await self._store.reload(run_id, token) if is_own else None

    async def release(self, tokens: dict[str, int]) -> None:
        own = [hold for hold in tokens.items() if await self._vet.may_hold(*hold)]
        await self._store.release(dict(own))

    async def retire(self, worker_id: str) -> None:
        await self._store.retire(self._vet.worker(worker_id))
