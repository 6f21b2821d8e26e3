"""Copies a run up to a step, as the journal of a new one."""

from msgspec.structs import replace

from perdure.model.history import History
from perdure.model.journal import Created, ResumeRequested, encode_entries
from perdure.model.status import Status


def forked_journal(
    source_id: str,
    journal: bytes,
    history: History,
    fresh: Created,
    from_step: int | None,
    new_input: bool,
) -> bytes:
    """A worker takes the copy back, as for a resume. `fresh` is the start of a plain new run."""
    ended = history.ended
    fresh = replace(fresh, metadata=history.created.metadata, forked_from=source_id)
    if from_step is None and (ended is None or ended.status is Status.SUCCESS):
        return encode_entries([fresh])
    # The same seed and time, so that what is kept replays as it was.
    old = history.created
    created = replace(fresh, at=old.at, seed=old.seed, last_step=old.last_step)
    resume = ResumeRequested(fresh.at, from_step, new_input)
    return encode_entries([created]) + journal.partition(b"\n")[2] + encode_entries([resume])
