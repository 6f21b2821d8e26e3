import json

import pytest

from perdure.model.limits import MAX_PAYLOAD_BYTES

VALUE = {"name": "Zoë 東京", "big": 2**70 + 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_files_read_the_same_however_they_were_saved(cli, encoding):
    text = json.dumps(VALUE, indent=2, ensure_ascii=False)
    (cli.folder / "in.json").write_text(text, encoding, newline="\r\n")
    assert cli.json("run", "flows:echo", "--input", "@in.json") == VALUE


def test_input_comes_from_stdin(cli):
    assert cli.json("run", "flows:echo", "--input", "-", stdin=json.dumps(VALUE)) == VALUE


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "flows:total", "--input", "{a: 1}"], "--input is not valid JSON"),
        (["run", "flows:total", "--input", "[1]"], "--input must be an object"),
        (["run", "flows:total", "--input", '{"a": "x"}'], "input a: Expected `int`"),
        (["run", "flows:total", "--input", "@absent"], "@absent cannot be read"),
        (["run", "flows:total"], "needs the input 'a'"),
        (["run", "flows:totl"], "Did you mean 'total'?"),
        (["run", "flows:Sum"], "not decorated"),
        (["run", "flows"], "file.py:name"),
        (["run", "absent.py:x"], "no Python file"),
        (["run", "absent:x"], "No module named 'absent'"),
        (["start", "total"], "--allow-unknown"),
        (["start", "total", "--delay", "soon"], "--delay: 'soon' is not a duration"),
        (["list", "--status", "done"], "'done' is not a status"),
        (["list", "--nope"], "--nope"),
        (["worker", "--pipelines", "absent"], "no pipeline file or folder"),
    ],
)
def test_bad_input_gets_one_line_and_stores_nothing(cli, arguments, cause):
    assert cause in cli.refusal(*arguments)
    assert not list(cli.folder.glob("perdure.db*"))


def test_input_past_the_limit_is_refused(cli):
    (cli.folder / "in.json").write_bytes(b" " * (MAX_PAYLOAD_BYTES + 1))
    assert "limit" in cli.refusal("run", "flows:echo", "--input", "@in.json")


def test_a_bad_url_is_refused_without_its_password(cli):
    line = cli.refusal("--db", "oracle://me:hunter2@localhost/db", "list")
    assert "unknown scheme" in line and "hunter2" not in line


def test_a_bad_log_level_is_named(cli):
    assert "PERDURE_LOG_LEVEL" in cli.refusal("list", env={"PERDURE_LOG_LEVEL": "loud"})


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("json.loads('')", "JSONDecodeError"),
        ("def f(:", "SyntaxError"),
        ("import absent", "ModuleNotFoundError"),
        ("perdure.workflow(lambda: 1)", "InvalidInput"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_an_error_on_import_names_the_file_and_line(cli, statement, kind):
    cli.processes.write("bad.py", f"import json, perdure\n{statement}\n")
    assert f"bad.py:2: {kind}" in cli.refusal("run", "bad.py:x")


def test_a_file_in_a_package_is_imported_under_the_name_of_the_package(cli):
    (cli.folder / "src/shop").mkdir(parents=True)
    cli.processes.write("src/shop/__init__.py", "PRICE = 3")
    source = """
        from perdure import workflow
        from . import PRICE

        @workflow
        async def who():
            return [__name__, PRICE]
    """
    cli.processes.write("src/shop/orders.py", source)
    assert cli.json("run", "src/shop/orders.py:who") == ["shop.orders", 3]


def test_a_file_elsewhere_finds_its_neighbours(cli):
    (cli.folder / "jobs").mkdir()
    (cli.folder / "flows.py").rename(cli.folder / "jobs/flows.py")
    cli.processes.write("jobs/my-jobs.v2.py", "from flows import echo")
    assert cli.json("run", "jobs/my-jobs.v2.py:echo") == {}


def test_a_file_named_like_a_loaded_module_is_refused(cli):
    (cli.folder / "flows.py").rename(cli.folder / "asyncio.py")
    assert "'asyncio' is taken" in cli.refusal("run", "asyncio.py:echo")
