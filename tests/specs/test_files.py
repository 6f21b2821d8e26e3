import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from perdure import InvalidSpec
from perdure.specs.reader import read_pipeline
from tests.specs.conftest import write

ROOT = Path(__file__).parents[2]
CLEAN = """\
name: nightly
max_parallel: 2
schedule:
  days: Mon,Fri
  start: "09:00"
  end: "18:00"
  interval_minutes: 30
steps:
  - name: pull
    run: "true"
    retries: 3
    timeout_seconds: 120
  - name: report
    run: |
      echo é
      echo b
    depends_on: [pull]
    continue_on_error: true
"""
FLOWA = """\
name: legacy
workspace: Finance
teams_chat: https://example.com/hook
use_uv: true
schedule: {days: AllDays, start: "9:00", timezone: America/Sao_Paulo}
steps:
  - {name: a, run: python a.py, working_dir: scripts, depends_on: []}
  - {name: b, run: python b.py, use_uv: false, depends_on: a}
"""


def read(content):
    Path("p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_pipeline("p.yaml")


def problems(source):
    with pytest.raises(InvalidSpec) as refused:
        read(source) if isinstance(source, str | bytes) else read_pipeline(write(source, "p.yaml"))
    return refused.value.problems


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("name: nightly", "\ufeffname: nightly"),
        ("name: nightly", "# note\n---\nname: nightly   \ndescription:\nenv: ~\nparams:"),
        ("\n", "\r\n"),
        ('"09:00"', "09:00"),
        ('"18:00"', "18:00"),
        ('"true"', "true"),
        ("retries: 3", 'retries: "3"'),
        ("retries: 3", "retries: 3.0\n    depends_on:\n    env:"),
        ("120", "2m"),
        ("Mon,Fri", "[Mon, Fri]"),
        ("[pull]", "pull"),
        ("[pull]", "[pull, pull]"),
        ("error: true", "error: Yes"),
        ("    retries: 3\n", "    <<: {retries: 9, run: other}\n    retries: 3\n"),
        ("steps:\n  - name: pull", "x-d: &d {retries: 1}\nsteps:\n  -\n  - <<: *d\n    name: pull"),
        ("error: true\n", "error: true\n---\n"),
    ],
)
def test_a_file_as_people_type_it_reads_like_a_clean_one(old, new):
    assert old in CLEAN
    assert read(CLEAN.replace(old, new)) == read(CLEAN)


def test_the_values_of_a_file_are_the_ones_written():
    spec = read(CLEAN.replace('"', "").encode("utf-16"))
    window = {"days": "Mon,Fri", "start": "09:00", "end": "18:00", "interval": 1800}
    assert (spec.schedule, spec.max_parallel) == ({"window": window}, 2)
    pull, report = spec.steps
    assert (pull.command, pull.retries, pull.timeout) == ("true", 3, 120)
    assert (report.command, report.depends_on) == ("echo é\necho b\n", ["pull"])


def test_environment_values_stay_as_they_are_written():
    spec = read("name: p\nenv: {A: 1.10, B: no, C: 007, D: , E: null}\nsteps: [{name: a, run: x}]")
    assert spec.env == {"A": "1.10", "B": "no", "C": "007", "D": "", "E": ""}


def test_a_file_for_flowa_loads_unchanged():
    a, b = read(FLOWA).steps
    assert (a.command, a.working_dir, b.command) == ("uv run python a.py", "scripts", "python b.py")


def test_every_problem_is_told_at_once_with_its_line():
    found = problems("""\
name: p
steps:
  - name: transform
    run: x
    retires: 1
  - name: load
    run: x
    depends_on: transfrom
    depends_on: transform
    retries: many
  - {name: load, run: x}
  - {name: a, run: x, depends_on: b}
  - {name: b, run: x, depends_on: a}
""")
    assert found == [
        'p.yaml:5: step "transform": there is no key "retires" here. Did you mean "retries"?',
        'p.yaml:8: step "load" depends on "transfrom", which does not exist. '
        'Did you mean "transform"?',
        'p.yaml:9: the key "depends_on" is also on line 8',
        'p.yaml:10: step "load": retries must be a whole number, 0 or more, not "many"',
        'p.yaml:11: another step is named "load" already',
        "p.yaml:12: steps depend on each other in a cycle: a -> b -> a",
    ]


def step(**keys):
    return [{"name": "a", **keys}]


ONE = step(run="x")
LOOP = {"name": "loop", "for_each": [1], "steps": ONE}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "the file is empty"),
        ("- a", "must be a mapping"),
        ("name: p\nsteps:\n\t- a", "not tabs"),
        ("name:\xa0p\nsteps: []", "no-break spaces"),
        ("```yaml\nname: p", "leave out the ```"),
        ("name: p\n---\nname: q", "one pipeline"),
        ("name: caf\xe9".encode("latin-1"), "UTF-8"),
        ("name: p\nsteps:\n  - name: a\n    run: ! grep x y", "put the value in quotes"),
        ("name: p\nsteps: &s [*s]", "no anchor"),
        ("[" * 70 + "]" * 70, "nested deeper"),
        ("[" * 10_000, "nest"),
        ([], "1 to 250,000 steps"),
        (step(), "must have one of run"),
        (step(run="x", task="y"), "only one of run and task"),
        (step(run=["x"]), "must be text"),
        (step(run="x", retries=-1), "0 or more"),
        (step(run="x", timeout_seconds=0), "more than zero"),
        (step(run="x", depends_on="a"), "cycle: a -> a"),
        (step(run="echo ${{ run.id }}"), "pass them through `env`"),
        (step(run="x", env={"A B": "1"}), "environment variable"),
        (step(set={"v": "${{ w }}"}), 'no variable "w"'),
        (step(set={"v": "${{ v > 1 }}"}), "backticks"),
        (step(set={"v": "${{ steps.my-step }}"}), "hyphen"),
        (step(set={"v": "${{ lenght(v) }}"}), "length"),
        (step(set={"v": "${{ add(v) }}"}), "takes 2 arguments"),
        (step(set={"v": "${{ v"}), "not closed"),
        ([*ONE, {"name": "b", "set": {"v": "${{ steps.a.result }}"}}], "must depend on that"),
        ({"steps": [LOOP], "output": "${{ steps.a.result }}"}, 'read "loop" instead'),
        ({"steps": ONE, "env": {"A": "${{ steps.a.result }}"}}, 'no variable "steps"'),
        ({"steps": ONE, "max_parallel": 0}, "1 or more"),
        ({"steps": ONE, "params": {"n": {"type": "int", "default": "x"}}}, "a number"),
        ({"steps": ONE, "params": {"n": {"masked": True, "default": "x"}}}, "no default"),
        ({"steps": ONE, "schedule": {"days": "Moonday"}}, "(?i)moonday"),
        ({"steps": ONE, "schedule": {"end": "25:00"}}, "25:00"),
        ({"steps": ONE, "schedule": {"timezone": "Europe/Berlim"}}, "Europe/Berlin"),
        ({"steps": ONE, "params": {"n": 1}, "schedule": {"input": {"n": "x"}}}, "schedule's n"),
        ({"steps": ONE, "params": {"n": None}, "schedule": "@daily"}, "required parameter"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_problem_that_names_the_cause(source, cause):
    (problem,) = problems(source)
    assert re.match(r"p\.yaml:\d+: ", problem)
    assert re.search(cause, problem)


def test_a_file_past_the_limits_is_refused():
    assert "8 MiB" in problems(b"#" * (9 << 20))[0]
    bomb = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 30)]
    assert "aliases expanded" in problems("\n".join(["x-0: &a0 x", *bomb]))[0]


def test_a_long_chain_whose_steps_all_read_the_first_is_checked():
    env = {"A": "${{ steps.s0.outputs.a }}"}
    chain = [
        {"name": f"s{n}", "run": "x", "env": env, "depends_on": f"s{n - 1}"} for n in range(1, 5000)
    ]
    assert len(read_pipeline(write([{"name": "s0", "run": "x"}, *chain])).steps) == 5000


def test_the_published_schema_is_current_and_agrees_with_the_reader(cli):
    schema = cli.json("validate", "--schema")
    assert schema == json.loads((ROOT / "docs/pipeline.schema.json").read_text())
    for source in CLEAN, FLOWA, (ROOT / "examples/etl/pipelines/sales.yaml").read_text():
        jsonschema.validate(yaml.safe_load(source), schema)
    for old, new in ("retries", "retires"), ("retries: 3", "retries: x"), ('run: "true"', ""):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(CLEAN.replace(old, new)), schema)


@pytest.mark.parametrize("page", ["pipelines.md", "specs.md"])
def test_the_pipelines_in_the_manual_are_valid(page):
    sources = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert sources
    assert all(read(source).steps for source in sources)


def test_parameters_that_commands_could_not_tell_apart_are_refused():
    with pytest.raises(
        InvalidSpec, match=r"p.yaml:2: env and ENV would both be .PERDURE_PARAM_ENV"
    ):
        read("name: p\nparams: {env: a, ENV: b}\nsteps: [{name: s, run: env}]")
