"""What has happened to a run and is not yet in its journal, in the order in which it happened."""

from collections import deque
from collections.abc import Container

from perdure.model.journal import CancelRequested, Completed, Entry, decode_entries
from perdure.model.records import Mail

# Shared by the many runs that never get mail, and so never changed.
_NO_MESSAGES: deque[tuple[Entry, int]] = deque()


class Mailbox:
    """Merges outcomes from this worker with the run's stored mail, by time."""

    __slots__ = (
        "_cancel",
        "_cancel_seq",
        "_messages",
        "_read",
        "cancel_at",
        "has_mail",
        "outcomes",
        "taken",
    )

    _cancel_seq: int  # once there is a cancel

    def __init__(self, taken: int) -> None:
        self.outcomes: deque[Entry] = deque()
        self.has_mail = False
        # How much of the stored mail has been handed out.
        self.taken = taken
        self.cancel_at: int | None = None
        self._read = taken
        self._cancel: Entry | None = None
        self._messages = _NO_MESSAGES

    def add(self, mail: Mail) -> bool:
        """Whether any of it is new."""
        if mail.sent <= self._read:
            return False
        if self._messages is _NO_MESSAGES:
            self._messages = deque()
        pieces = []
        for seq, body in mail.parts:
            if seq >= self._read:
                pieces.append(body)
                if body.endswith(b"\n"):
                    (message,) = decode_entries(b"".join(pieces))
                    self._messages.append((message, seq + 1))
                    pieces = []
        if mail.cancel_at is not None and self.cancel_at is None:
            self.cancel_at, self._cancel = mail.cancel_at, CancelRequested(mail.cancel_at)
            numbers = set(range(self._read, mail.sent)) - {seq for seq, _ in mail.parts}
            self._cancel_seq = min(numbers, default=mail.sent)
        self._read = mail.sent
        self._catch_up()
        return True

    def put_first(self, expired_gates: Container[int]) -> None:
        """The mail that a turn was refused for goes ahead of what would lead there again."""
        if self._cancel is not None:
            self._cancel.at = 0
        first = self.outcomes[0].at if self.outcomes else None
        for message, _ in reversed(self._messages):
            # Only a decision, and the mail ahead of it, goes before timers too.
            if type(message) is Completed and message.step in expired_gates:
                first = 1
            if first is not None:
                message.at = min(message.at, first)

    def peek(self) -> Entry | None:
        first = self._messages[0][0] if self._messages else None
        if self._cancel is not None and (
            first is None or self._cancel.at < first.at or not self._can_take_message()
        ):
            first = self._cancel
        if self.outcomes and (first is None or self.outcomes[0].at < first.at):
            return self.outcomes[0]
        return first

    def remove(self, entry: Entry) -> None:
        """Hand out the entry that `peek` gave."""
        if self.outcomes and entry is self.outcomes[0]:
            self.outcomes.popleft()
            return
        if entry is self._cancel:
            self._cancel = None
        else:
            self.taken = self._messages.popleft()[1]
        self._catch_up()

    def take_all(self) -> list[Entry]:
        entries = []
        while entry := self.peek():
            self.remove(entry)
            entries.append(entry)
        return entries

    def take_messages(self) -> list[Entry]:
        """All that come before a cancel."""
        messages = []
        while self._messages and self._can_take_message():
            message, self.taken = self._messages.popleft()
            messages.append(message)
        self._catch_up()
        return messages

    def _can_take_message(self) -> bool:
        """Mail is taken by number, so to take a later message would lose a cancel that waits."""
        return self._cancel is None or self._messages[0][1] <= self._cancel_seq

    def _catch_up(self) -> None:
        # A cancel takes a number without a part, so numbers can be left over.
        self.has_mail = self._cancel is not None or bool(self._messages)
        if not self.has_mail:
            self.taken = self._read
