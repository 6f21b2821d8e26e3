"""A spec. YAML files and the builder both come down to this.

A "template" is a JSON value whose strings may hold `${{ expression }}`.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from perdure.model import codec

TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list[Any],
    "object": dict[str, Any],
    "any": Any,
}
ANY_ERROR = "*"


class Input(Struct, kw_only=True, omit_defaults=True):
    type: str = "any"
    required: bool = False
    default: Any = None
    searchable: bool = False
    masked: bool = False
    description: str = ""


class Node(Struct, kw_only=True, omit_defaults=True, tag_field="do"):
    """One step of a block. It starts when those it depends on have ended well."""

    name: str
    description: str = ""
    depends_on: list[str] = []
    continue_on_error: bool = False
    # What to do after a technical failure, and after each named business error.
    on_failure: "Block" = []
    on_error: "dict[str, Block]" = {}

    def blocks(self) -> "list[Block]":
        return [self.on_failure, *self.on_error.values()]


class Attempted(Node, kw_only=True):
    retries: int | None = None
    retry_delay: float | None = None
    timeout: float | None = None


class Shell(Attempted, tag="run", kw_only=True):
    command: str
    env: dict[str, Any] = {}
    working_dir: str | None = None


class Task(Attempted, tag="task", kw_only=True):
    task: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    queue: str | None = None


class Child(Node, tag="workflow", kw_only=True):
    workflow: str
    input: dict[str, Any] = {}
    detached: bool = False


class Assign(Node, tag="set", kw_only=True):
    values: dict[str, Any]


class Sleep(Node, tag="sleep", kw_only=True):
    seconds: Any


class Wait(Node, tag="wait_for", kw_only=True):
    signal: str
    timeout: float | None = None


class Ask(Node, tag="approval", kw_only=True):
    message: Any = None
    assignee: Any = None
    form: dict[str, Input] = {}
    timeout: float | None = None


class Fail(Node, tag="fail", kw_only=True):
    error: str
    message: Any = ""
    details: Any = None


class If(Node, tag="if", kw_only=True):
    condition: str
    then: "Block" = []
    otherwise: "Block" = []

    def blocks(self) -> "list[Block]":
        return [self.then, self.otherwise, *super().blocks()]


class Compound(Node, kw_only=True):
    steps: "Block" = []

    def blocks(self) -> "list[Block]":
        return [self.steps, *super().blocks()]


class Group(Compound, tag="steps", kw_only=True):
    """Its steps run in sequence or side by side, as their dependencies say."""


class While(Compound, tag="while", kw_only=True):
    condition: str


class ForEach(Compound, tag="for_each", kw_only=True):
    items: Any
    variable: str = "item"


AnyNode: TypeAlias = (
    Shell | Task | Child | Assign | Sleep | Wait | Ask | Fail | If | Group | While | ForEach
)
Block: TypeAlias = list[AnyNode]


class Spec(Struct, kw_only=True, omit_defaults=True):
    name: str
    steps: Block
    description: str = ""
    inputs: dict[str, Input] = {}
    output: Any = None
    max_parallel: int | None = None
    env: dict[str, Any] = {}
    working_dir: str | None = None
    queue: str | None = None
    # The arguments of `@schedule`, with a window as a mapping.
    schedule: dict[str, Any] | None = None

    @property
    def version(self) -> str:
        """From the content alone, so comments and layout do not count."""
        return codec.digest(self.encode())[:16]

    @property
    def has_shell(self) -> bool:
        return any(type(node) is Shell for node in walk(self.steps))

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes | str) -> "Spec":
        return msgspec.json.decode(data, type=cls)


def walk(block: Block) -> Iterator[AnyNode]:
    for node in block:
        yield node
        for inner in filter(None, node.blocks()):
            yield from walk(inner)
