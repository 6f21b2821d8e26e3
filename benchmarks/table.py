"""The one shape of all results: rows that set a figure against a baseline or a limit."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

MET, MISSED = "met", "MISSED"
NOT_INSTALLED, FAILED = "not installed", "failed"
HEADINGS = ["Work", "Perdure", "Baseline", "Its figure", "Ratio", "Range", "Target", "Verdict"]


@dataclass
class Series:
    """What one side measured in each round, or the reason why there is no figure."""

    values: list = field(default_factory=list)
    problem: str = ""

    def __getitem__(self, name: str) -> "Series":
        """One of the figures, where a round measures several."""
        return Series([value[name] for value in self.values], self.problem)

    def cell(self, unit: str) -> str:
        return self.problem or f"{figure(median(self.values))} {unit}"


class Row(NamedTuple):
    work: str
    figure: str
    baseline: str = ""
    its_figure: str = ""
    ratio: str = ""
    range: str = ""
    target: str = ""
    verdict: str = ""


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def compared(
    work: str, unit: str, ours: Series, baseline: str, theirs: Series, target: float | None = None
) -> Row:
    """The ratio is how many times better Perdure's figure is: the median of the rounds' ratios."""
    row = Row(work, ours.cell(unit), baseline, theirs.cell(unit))
    if target:
        row = row._replace(target=f"{target:.2g}x", verdict="not measured")
    if ours.problem or theirs.problem:
        return row
    better, worse = (ours, theirs) if unit.endswith("/s") else (theirs, ours)
    ratios = sorted(a / b for a, b in zip(better.values, worse.values, strict=True))
    return row._replace(
        ratio=f"{median(ratios):.2f}x",
        range=f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
        verdict="" if not target else MET if median(ratios) >= target else MISSED,
    )


def alone(work: str, unit: str, ours: Series, under: float | None = None) -> Row:
    row = Row(work, ours.cell(unit))
    if under is None:
        return row
    verdict = "not measured" if ours.problem else MET if median(ours.values) < under else MISSED
    return row._replace(target=f"under {under:g} {unit}", verdict=verdict)


def print_table(rows: Iterable[Iterable[str]]) -> None:
    """As Markdown, with the first row as its head."""
    head, *body = rows
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    for row in [head, ["-" * width for width in widths], *body]:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
