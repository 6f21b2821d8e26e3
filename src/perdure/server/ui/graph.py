"""A spec drawn from left to right, and the status of each of its nodes in a run."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import TopologicalSorter

from perdure.model.status import FINISHED, Status
from perdure.model.views import StepInfo
from perdure.specs import model

WIDTH, HEIGHT = 148, 44
_PITCH_X, _PITCH_Y, _MARGIN = WIDTH + 40, HEIGHT + 16, 20
_TALLEST_COLUMN = 60
# A step in a loop takes the first of these that any of its rounds has.
_URGENCY = (
    *(Status.FAILED, Status.RUNNING, Status.WAITING, Status.PENDING, Status.CANCELLED),
    *(Status.FAILED_IGNORED, Status.SUCCESS, Status.SKIPPED, Status.SUSPENDED),
)
_PASSED = (Status.SUCCESS, Status.FAILED_IGNORED)


@dataclass
class Box:
    name: str
    kind: str
    inside: "Box | None"
    # The boxes that lead to it, and whether they do so by failing.
    after: dict[str, bool]
    needs: list[str]
    column: int = 0
    row: int = 0

    @property
    def x(self) -> int:
        return _MARGIN + self.column * _PITCH_X

    @property
    def y(self) -> int:
        return _MARGIN + self.row * _PITCH_Y


@dataclass
class Graph:
    boxes: dict[str, Box] = field(default_factory=dict)
    size = WIDTH, HEIGHT
    # SVG paths.
    edges: str = ""
    failure_edges: str = ""
    width: int = 0
    height: int = 0

    def add(self, block: model.Block, inside: Box | None, on_failure: bool = False) -> list[str]:
        """Returns the boxes with which the block ends."""
        nodes, ends = {node.name: node for node in block}, dict[str, list[str]]()
        order = TopologicalSorter({node.name: node.depends_on for node in block}).static_order()
        for node in map(nodes.__getitem__, order):
            after = {end: False for name in node.depends_on for end in ends[name]}
            after = after or ({inside.name: on_failure} if inside else {})
            kind = str(node.__struct_config__.tag)
            kind = "shell" if kind == "run" else kind.replace("_", " ")
            box = self.boxes[node.name] = Box(node.name, kind, inside, after, node.depends_on)
            handlers = model.Node.blocks(node)
            bodies = node.blocks()[: -len(handlers)]
            ends[node.name] = [end for body in bodies for end in self.add(body, box)]
            if not all(bodies) or not bodies:
                ends[node.name].append(node.name)
            for handler in handlers:
                self.add(handler, box, on_failure=True)
        needed = {name for node in block for name in node.depends_on}
        return [end for name in nodes if name not in needed for end in ends[name]]

    def arrange(self) -> None:
        depths: dict[str, int] = {}
        layers: dict[int, list[Box]] = defaultdict(list)
        for box in self.boxes.values():
            depths[box.name] = 1 + max((depths[name] for name in box.after), default=-1)
            layers[depths[box.name]].append(box)
        rows, column = min(max(map(len, layers.values()), default=1), _TALLEST_COLUMN), 0
        for _, layer in sorted(layers.items()):
            # Each near those that lead to it, so that few edges cross.
            layer.sort(key=lambda b: sum(self.boxes[n].row for n in b.after) / (len(b.after) or 1))
            layer.sort(key=lambda b: any(b.after.values()))  # handlers go below the main path
            top = max(rows - len(layer), 0) // 2 if rows <= 6 else 0
            for place, box in enumerate(layer):
                box.column, box.row = column + place // rows, top + place % rows
            column = layer[-1].column + 1
        self.width = 2 * _MARGIN + (column - 1) * _PITCH_X + WIDTH
        self.height = 2 * _MARGIN + (rows - 1) * _PITCH_Y + HEIGHT
        self.edges, self.failure_edges = (
            "".join(
                _edge(self.boxes[name], box)
                for box in self.boxes.values()
                for name, fails in box.after.items()
                if fails is wanted
            )
            for wanted in (False, True)
        )

    def statuses(self, steps: list[StepInfo], run: Status) -> dict[str, Status]:
        found: dict[str, Status] = {}
        for step in steps:
            name = step.name if step.name in self.boxes else step.name.partition("[")[0]
            found[name] = min(step.status, found.get(name, step.status), key=_URGENCY.index)
        if run in FINISHED or run is Status.PENDING:
            return found
        # Steps that make no call are recorded only when they end.
        for box in self.boxes.values():
            if box.name in found or box.kind in ("shell", "task", "workflow", "approval"):
                continue
            is_reached = box.inside is None or found.get(box.inside.name) is Status.RUNNING
            if is_reached and all(found.get(name) in _PASSED for name in box.needs):
                waits = box.kind in ("sleep", "wait for")
                if not any(box.after.values()):
                    found[box.name] = Status.WAITING if waits else Status.RUNNING
        return found


def _edge(source: Box, target: Box) -> str:
    def bend(x: int, y: int, to_y: int) -> str:
        return f"C{x + 20} {y} {x + 14} {to_y} {x + 34} {to_y}"

    x, y, end_y = source.x + WIDTH, source.y + HEIGHT // 2, target.y + HEIGHT // 2
    path = f"M{x} {y}"
    if target.column > source.column + 1:  # it passes other columns in the gap between two rows
        gap = end_y + (_PITCH_Y // 2 if y >= end_y else -_PITCH_Y // 2)
        path += f"{bend(x, y, gap)}H{target.x - 40}"
        x, y = target.x - 40, gap
    return f"{path}{bend(x, y, end_y)}h5m-4-3.5l4 3.5l-4 3.5"


@lru_cache(maxsize=32)
def draw(body: str) -> Graph:
    """Of a stored spec."""
    graph = Graph()
    graph.add(model.Spec.decode(body).steps, None)
    graph.arrange()
    return graph
