"""A run as a file: JSON, with a line for each entry of its journal."""

import msgspec
from msgspec import Raw, Struct

from perdure.model.errors import InvalidInput
from perdure.model.history import History
from perdure.model.journal import decode_entries
from perdure.model.lanes import DefinitionKind
from perdure.model.status import Status

FORMAT = 1
# What a call's digest begins with once it has been left out.
NO_DIGEST = "masked "


class _Head(Struct):
    perdure_export: int


class Export(_Head):
    run_id: str
    kind: DefinitionKind
    name: str
    version: str
    status: Status
    # Whether any value was left out.
    masked: bool
    # The spec that the run follows, if it has no code.
    spec: Raw
    journal: list[Raw]

    def text(self) -> str:
        head = msgspec.json.encode(msgspec.structs.replace(self, journal=[])).removesuffix(b"]}")
        return b"\n".join([head, b",\n".join(self.journal), b"]}\n"]).decode()


def read_export(data: bytes, source: str) -> tuple[Export, History]:
    from json import detect_encoding

    try:
        # Stored values are read in their compact spelling, whatever a formatter has made of them.
        compact = msgspec.json.format(data.decode(detect_encoding(data)), indent=-1)
        if (found := msgspec.json.decode(compact, type=_Head).perdure_export) <= FORMAT:
            export = msgspec.json.decode(compact, type=Export)
            history = History(decode_entries(b"\n".join(export.journal)))
            if history.created:
                return export, history
    except (ValueError, IndexError, RecursionError) as error:
        raise InvalidInput(f"{source} is not a whole file from `perdure export`: {error}") from None
    raise InvalidInput(
        f"{source} is from a newer Perdure (format {found}; this version reads up to {FORMAT})"
    )
