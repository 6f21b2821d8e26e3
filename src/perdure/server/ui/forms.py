"""A form made from a JSON Schema, and the value made from what was typed into it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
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
        if self.type == "string":
            return text
        try:
            return codec.parse_json(text, self.label)
        except InvalidInput:
            if self.type == "any":
                return text
            if self.type in ("integer", "number"):
                kind = "a whole number" if self.type == "integer" else "a number"
                raise InvalidInput(f"{self.label} must be {kind}, such as 1200") from None
            raise


def fields_of(schema: dict[str, Any] | None, masked: Collection[str] = ()) -> list[Field]:
    """Required records are spread out into their own fields."""
    definitions = (schema or {}).get("$defs", {})

    def resolved(part: Any) -> dict[str, Any]:
        part = part if isinstance(part, dict) else {}
        return {**definitions.get(str(part.get("$ref")).rpartition("/")[2], {}), **part}

    def walk(record: dict[str, Any], path: tuple[str, ...]) -> Iterator[Field]:
        for name, given in record.get("properties", {}).items():
            part, own = resolved(given), (*path, name)
            options = [resolved(option) for option in part.get("anyOf", [{}])]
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

    return list(walk(resolved(schema), ()))


def read_input(fields: list[Field], form: Form, shown: Any = None) -> dict[str, Any]:
    """An empty field is left out, so that its default holds, unless it was `shown` empty."""
    if form.get("input_as") == "json":
        text = form.get("input", "").strip() or "{}"
        return dict(as_object("the input", codec.parse_json(text, "the input")))
    data: dict[str, Any] = {}
    for field in fields:
        record, before, name = data, shown or {}, field.path[-1]
        for key in field.path[:-1]:
            record, before = record.setdefault(key, {}), before.get(key) or {}
        if text := form.get(field.name, ""):
            record[name] = field.parse(text)
        elif name in before and before[name] in (None, ""):
            record[name] = before[name]
        elif field.required and (field.nullable or field.type == "string"):
            record[name] = None if field.nullable else ""
    return data
