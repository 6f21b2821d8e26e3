import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/testing.md").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["perdure"]


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE)


def run_pytest(processes, source):
    processes.write("test_it.py", source)
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = processes.run("-m", "pytest", "-p", PLUGIN, "-W", "error", "test_it.py", env=alone)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_manuals_tests_pass_with_the_plugin_alone(processes):
    source = "\n".join(blocks("python"))
    assert f"{source.count('def test_')} passed" in run_pytest(processes, source)


def test_the_plugin_loads_none_of_perdure_until_it_is_used(processes):
    source = "from sys import modules\n"
    source += f"def test(): assert {PLUGIN!r} in modules and 'perdure' not in modules"
    assert "1 passed" in run_pytest(processes, source)


def test_the_example_catches_the_double_charge_and_passes_with_the_key(processes):
    done = processes.run(ROOT / "examples/double_charge.py")
    assert (done.returncode, done.stderr) == (0, "")
    careless, careful = done.stdout.split("--- careful_checkout")
    (as_in_the_manual,) = blocks("text")
    assert as_in_the_manual in careless
    assert careful.strip() == "All 7 cases pass."
