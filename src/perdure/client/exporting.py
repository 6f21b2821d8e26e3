"""Takes a run out of the database, without its secrets."""

from msgspec import Raw

from perdure.client.base import ClientBase, read_entries
from perdure.model.exports import FORMAT, NO_DIGEST, Export
from perdure.model.history import History, load_metadata
from perdure.model.journal import NULL, Called, Kind, encode_entries
from perdure.model.masking import MASK
from perdure.model.redacting import redact, with_secrets


class Exporting(ClientBase):
    async def export_workflow(self, run_id: str) -> str:
        """The text of a file for `replay`, without the run's masked values."""
        if remote := (link := await self._open()).remote:
            return await remote.export(run_id)
        run, stored, _ = await self._journal(run_id)
        metadata = load_metadata(History(read_entries(run_id, stored)[:1]).created)
        metadata = with_secrets(metadata, stored)
        entries = read_entries(run_id, redact(stored, metadata))
        masked = bool(metadata)
        for entry in entries if masked else ():
            if type(entry) is Called and _hides_something(entry):
                entry.digest = f"{NO_DIGEST}{entry.step}"
        lane = run.lane
        spec = await link.store.get_spec(lane.name, lane.version) if lane.version else None
        body = Raw(spec.body) if spec else NULL
        lines = list(map(Raw, encode_entries(entries).splitlines()))
        return Export(
            FORMAT, run_id, lane.kind, lane.name, lane.version, run.status, masked, body, lines
        ).text()


def _hides_something(call: Called) -> bool:
    """Then its digest would let anyone try out guesses at a masked value."""
    is_partial = MASK in call.preview or call.preview.endswith("...") or " items]" in call.preview
    return is_partial and call.kind in (Kind.ACTIVITY, Kind.CHILD)
