"""Those workflows that a spec can express, built in Python and written in YAML."""

from pathlib import Path

from benchmarks.doors.work import ELSEWHERE
from perdure import SpecBuilder

_CHAINS = {"plain": "add", "threaded": "add_in_thread", "distant": ELSEWHERE}
_CHILDREN_AT_ONCE = 200

_CHAIN = """
  - {name: a, task: TASK, args: [FIRST]}
  - {name: b, task: TASK, args: ["${{ steps.a.result }}"], depends_on: a}
  - {name: c, task: TASK, args: ["${{ steps.b.result }}"], depends_on: b}
output: ${{ steps.c.resultFIELD }}
"""


def _chain(task, first='"${{ x }}"', field=""):
    return _CHAIN.replace("TASK", task).replace("FIRST", first).replace("FIELD", field)


PIPELINES = {name: _chain(task) for name, task in _CHAINS.items()} | {
    "modelled": _chain("renumber", '{number: "${{ x }}"}', ".number"),
    "carrying": """
  - {name: a, task: echo, args: ["${{ x }}"]}
output: ${{ steps.a.result }}
""",
    "parent": """
  - {name: a, workflow: yaml-plain, input: {x: "${{ x }}"}}
output: ${{ steps.a.result }}
""",
    "family": """
  - name: each
    for_each: x
    steps:
      - {name: a, workflow: yaml-plain, input: {x: "${{ item }}"}}
output: ${{ steps.each.result }}
""",
    "signalled": """
  - {name: a, wait_for: go}
output: ${{ add(x, steps.a.result) }}
""",
    "gated": """
  - {name: finance, approval: Agreed}
output: ${{ steps.finance.result.approved && add(x, `3`) }}
""",
}


def write_pipelines(folder: Path) -> None:
    for name, steps in PIPELINES.items():
        head = f"name: yaml-{name}\nmax_parallel: {_CHILDREN_AT_ONCE}\n"
        (folder / f"{name}.yaml").write_text(f"{head}params:\n  x: {{type: any}}\nsteps:{steps}")


def _thrice(spec, task, x):
    return spec.task(task, spec.task(task, spec.task(task, x)))


def _family(spec, x):
    with spec.for_each(x, name="each") as item:
        spec.child("spec-plain", {"x": item})
    return spec.result("each")


_BUILT = {
    **{name: lambda spec, x, task=task: _thrice(spec, task, x) for name, task in _CHAINS.items()},
    "modelled": lambda spec, x: _thrice(spec, "renumber", {"number": x})["number"],
    "carrying": lambda spec, x: spec.task("echo", x),
    "parent": lambda spec, x: spec.child("spec-plain", {"x": x}),
    "family": _family,
    "signalled": lambda spec, x: x + spec.wait_for("go"),
    "gated": lambda spec, x: spec.approval("finance")["approved"] & (x + 3),
}


def built_specs():
    for name, build in _BUILT.items():
        spec = SpecBuilder(f"spec-{name}", max_parallel=_CHILDREN_AT_ONCE)
        spec.output(build(spec, spec.input("x")))
        yield spec
