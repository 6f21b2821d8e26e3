import pytest

from tests.cli.conftest import Cli


@pytest.fixture
def cli(processes):
    return Cli(processes)


def test_preview_prints_local_times_and_needs_no_database(cli):
    done = cli(
        *("schedules", "preview", "30 * * * *", "--timezone", "America/New_York"),
        *("--after", "2027-11-07T00:30", "--count", "2"),
    )
    assert done.stdout.split() == ["2027-11-07T01:30:00-04:00", "2027-11-07T01:30:00-05:00"]
    assert len(cli.json("schedules", "--json", "preview", "@daily")) == 5
    assert not (cli.folder / "perdure.db").exists()


def test_a_schedule_is_made_paused_triggered_backfilled_and_deleted(cli):
    made = cli(
        *("schedule", "total", "--days", "mon-fri", "--start", "9:00", "--end", "10:00"),
        *("--timezone", "Asia/Tokyo", "--id", "sums", "--input", '{"a": 2}'),
        *("--import-workflows", "flows.py"),
    )
    assert made.stdout == "sums\n"
    cli("schedules", "pause", "sums", "--reason", "audit\x1b[2J")
    listed = cli("schedules").stdout
    assert "09:00-10:00 every 1h" in listed and r"audit\x1b[2J" in listed
    run_id = cli("schedules", "trigger", "sums").stdout.strip()
    planned = cli.json(
        "schedules", "backfill", "sums", "2024-01-05", "2024-01-05", "--dry-run", "--json"
    )
    assert [tick["scheduled_for"] for tick in planned] == [
        "2024-01-05T00:00:00Z",
        "2024-01-05T01:00:00Z",
    ]
    cli("schedules", "resume", "sums")
    shown = cli.json("schedules", "show", "sums", "--json")
    assert (shown["paused"], shown["input_data"]) == (False, {"a": 2})
    assert [tick["run_id"] for tick in shown["history"] if tick["run_id"]] == [run_id]
    assert run_id in cli("schedules", "show", "sums").stdout
    cli("start", "total", "--input", '{"a": 1}', "--key", "acme", "--import-workflows", "flows.py")
    assert [run["run_id"] for run in cli.json("list", "--schedule", "sums", "--json")] == [run_id]
    cli("schedules", "delete", "sums")
    assert "no schedule has the id 'sums'" in cli.refusal("schedules", "show", "sums", code=1)


def test_a_queues_limits_are_set_listed_and_lifted(cli):
    assert "5 per 1m" in cli("limits", "mail", "--rate", "5", "--per", "1m").stdout
    assert cli.json("limits", "--json")["queue mail"]["rate"] == 5
    assert cli.json("limits", "mail", "--lift", "--json") == {}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["schedule", "x", "0 25 * * *", "--allow-unknown"], "hour, '25'"),
        (["schedule", "x", "@daily"], "--import-workflows"),
        (["schedules", "preview", "@daily", "--after", "noon"], "--after"),
        (["limits", "--rate", "5"], "name the queue"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, named):
    assert named in cli.refusal(*arguments)
