"""A form made from a JSON Schema, and the value made from what was typed into it."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from perdure.model import codec
from perdure.model.errors import InvalidInput
from perdure.model.inputs import as_object
from perdure.server.ui.pages import Form

_DEEPEST = 3
_EXAMPLES = {
    "date-time": "2027-01-31T09:00:00Z",
    "date": "2027-01-31",
    "time": "09:00:00",
    "duration": "PT1H30M",
    "decimal": "12.50",
    "array": "[ ]",
    "object": "{ }",
}


@dataclass
class Field:
    path: tuple[str, ...]
    # A JSON type, or "any".
    type: str
    required: bool
    nullable: bool
    masked: bool
    schema: dict[str, Any]

    @property
    def label(self) -> str:
        return ".".join(self.path)

    @property
    def name(self) -> str:
        return f"input.{self.label}"

    @property
    def choices(self) -> list[str]:
        values = [True, False] if self.type == "boolean" else self.schema.get("enum", [])
        return [self.as_text(value) for value in values if value is not None]

    @property
    def hint(self) -> str:
        names = {"any": "JSON or text", "array": "JSON list", "object": "JSON object"}
        return str(self.schema.get("format") or names.get(self.type, self.type))

    @property
    def placeholder(self) -> str:
        if self.schema.get("default") is not None and not self.masked:
            return self.as_text(self.schema["default"])
        return _EXAMPLES.get(str(self.schema.get("format", self.type)), "")

    def as_text(self, value: Any) -> str:
        return str(value) if self.type == "string" else codec.dump_plain(value).decode()

    def text_in(self, data: Any) -> str:
        for key in self.path:
            data = data.get(key) if isinstance(data, dict) else None
        return "" if data is None else self.as_text(data)

    def parse(self, text: str) -> Any:
        if self.type == "string":  # spaces count in free text, but not around a date or a decimal
            return text if self.schema.get("format") in (None, "password") else text.strip()
        try:
            return codec.parse_json(text, self.label)
        except InvalidInput:
            if self.type == "any":
                return text
            if self.type in ("integer", "number"):
                kind = "a whole number" if self.type == "integer" else "a number"
                raise InvalidInput(f"{self.label} must be {kind}, such as 1200") from None
            raise


def _resolved(schema: dict[str, Any], part: Any) -> dict[str, Any]:
    part = part if isinstance(part, dict) else {}
    return {**schema.get("$defs", {}).get(str(part.get("$ref")).rpartition("/")[2], {}), **part}


def fields_of(schema: dict[str, Any], masked: Collection[str] = ()) -> list[Field]:
    """Required records are spread out into their own fields."""

    def walk(record: dict[str, Any], path: tuple[str, ...]) -> Iterator[Field]:
        for name, given in record.get("properties", {}).items():
            part, own = _resolved(schema, given), (*path, name)
            options = [_resolved(schema, option) for option in part.get("anyOf", [{}])]
            real = [option for option in options if option.get("type") != "null"]
            part = real[0] | part if len(real) == 1 else part
            kind, nullable = part.get("type"), len(real) < len(options)
            if part.get("enum") and all(type(value) is str for value in part["enum"]):
                kind = "string"
            required = name in record.get("required", ())
            if part.get("properties") and required and not nullable and len(own) < _DEEPEST:
                yield from walk(part, own)
            else:
                hidden = own[0] in masked or part.get("format") == "password"
                kind = kind if isinstance(kind, str) else "any"
                yield Field(own, kind, required, nullable, hidden, part)

    return list(walk(_resolved(schema, schema), ()))


def read_input(fields: list[Field], form: Form, shown: Any = None) -> dict[str, Any]:
    """An empty field is left out, so that its default holds, unless it was `shown` empty.

    Values of `shown` that have no field stay.
    """
    if form.get("input_as") == "json":
        text = form.get("input", "").strip() or "{}"
        return dict(as_object("the input", codec.parse_json(text, "the input")))
    data: dict[str, Any] = deepcopy(shown or {})
    for field in fields:
        record, name = data, field.path[-1]
        for key in field.path[:-1]:
            if not isinstance(record.get(key), dict):
                record[key] = {}
            record = record[key]
        if text := form.get(field.name, ""):
            record[name] = field.parse(text)
        elif name in record and record[name] in (None, ""):
            continue
        elif field.required and (field.nullable or field.type == "string"):
            record[name] = None if field.nullable else ""
        else:
            record.pop(name, None)
    return data


def _as_record(form: dict[str, Any]) -> dict[str, Any]:
    """An approval may ask for one bare value, such as a number."""
    record = {"properties": {"data": form}, "required": ["data"], "$defs": form.get("$defs", {})}
    return form if "properties" in _resolved(form, form) else record


def approval_fields(form: dict[str, Any] | None) -> list[Field]:
    return [] if form is None else fields_of(_as_record(form))


def read_approval(form: dict[str, Any], typed: Form) -> Any:
    data = read_input(approval_fields(form), typed)
    return data if _as_record(form) is form else data.get("data")


def parse_time(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InvalidInput(f"{text!r:.60} is not a time, such as 2027-01-31T09:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
