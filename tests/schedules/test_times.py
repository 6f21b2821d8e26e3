"""When ticks are: known hard cases, and a slow reference that watches the clock on the wall."""

import random
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from perdure import InvalidInput, Window
from perdure.model.times import SECOND, to_datetime, to_micros
from perdure.model.timing import make_timing

MINUTE = timedelta(minutes=1)
DAYS = ["mon", "Tuesday", "WED", "thurs", "Fri", "saturday", "SUN"]
CHANGES = [
    ("America/New_York", "2027-03-14"),
    ("America/New_York", "2027-11-07"),
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("Australia/Lord_Howe", "2024-04-06"),  # by half an hour
    ("Australia/Lord_Howe", "2024-10-05"),
    ("Pacific/Apia", "2011-12-30"),  # a whole day is left out
    ("America/Sao_Paulo", "2017-10-15"),  # there is no midnight
    ("America/Sao_Paulo", "2018-02-18"),  # from midnight back into the day before
    ("America/Havana", "2024-11-03"),  # midnight comes twice
    ("Antarctica/Troll", "2024-10-27"),  # by two hours
]


def upcoming(cron, after, zone="UTC", count=1, window=None):
    timing = make_timing(cron, None, window, zone, 0)
    ticks = timing.between(to_micros(datetime.fromisoformat(after)) + 1, 2**62)
    return [f"{to_datetime(tick):%m-%d %H:%M}" for tick in islice(ticks, count)]


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 * * * *", "2027-11-07T05:00Z", ["11-07 05:30", "11-07 06:30", "11-07 07:30"]),
        ("30 1 * * *", "2027-11-07T00:00Z", ["11-07 05:30", "11-08 06:30"]),
        ("30 1 * * *", "2027-11-07T06:10Z", ["11-08 06:30"]),
        ("0 0 * * *", "2027-03-13T12:00Z", ["03-14 05:00", "03-15 04:00"]),
        ("30 2 * * *", "2027-03-13T12:00Z", ["03-14 07:00", "03-15 06:30"]),
    ],
)
def test_new_yorks_clock_changes_neither_double_nor_drop_a_tick(cron, after, expected):
    assert upcoming(cron, after, "America/New_York", len(expected)) == expected


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        *((f"0 0 * * {day}", "01-03 00:00") for day in ("0", "7", "SUN", "sunday", "Sun-Tue")),
        ("0 0 * * FRI-MON", "01-02 00:00"),
        ("0 0 * * mon, wed", "01-04 00:00"),
        ("0 0 * * MON#2", "01-11 00:00"),
        ("0 0 13 * MON", "01-04 00:00"),
        ("0 0 L February ?", "02-28 00:00"),
        ("0 0 1 NOV-FEB *", "02-01 00:00"),
        (" @Daily\n", "01-02 00:00"),
        ("30 5 13 * * *", "01-01 13:05"),
    ],
)
def test_cron_is_read_as_people_write_it(cron, expected):
    assert upcoming(cron, "2027-01-01T12:00Z") == [expected]


def test_a_window_across_midnight_belongs_to_the_day_that_it_starts_and_includes_its_end():
    window = Window("Fri", "23:00", "01:00", 3600)
    assert upcoming(None, "2027-01-01T00:00Z", count=4, window=window) == [
        *("01-01 23:00", "01-02 00:00", "01-02 01:00", "01-08 23:00")
    ]


@pytest.mark.parametrize(
    "days", ["Fri-Mon", "fri - MONDAY", "Sat, sun,MON;friday", DAYS[4:] + DAYS[:1]]
)
def test_days_are_a_list_or_a_range_in_any_spelling(days):
    assert make_timing(None, None, Window(days), "UTC", 0).days == (0, 1, 5, 6)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"cron": "61 * * * *"}, "minute, '61'"),
        ({"cron": "* 24 * * *"}, "hour, '24'"),
        ({"cron": "* * 0 * *"}, "day of month, '0'"),
        ({"cron": "* * * Smarch *"}, "month, 'Smarch'"),
        ({"cron": "* * * * FRY"}, "day of week, 'FRY'"),
        ({"cron": "*/0 * * * *"}, "minute"),
        ({"cron": "* * * *"}, "4 fields"),
        ({"cron": "0 0 30 2 *"}, "never fires"),
        ({"cron": "@dayly"}, "@daily"),
        ({"cron": 5}, "is text"),
        ({"cron": "@daily", "timezone": "Berlin"}, "Europe/Berlin'"),
        ({"cron": "@daily", "interval": 5}, "exactly one"),
        ({}, "exactly one"),
        *(({"interval": bad}, "interval") for bad in (0, -1, 0.001, float("nan"), "5m")),
        ({"window": Window("Mon,Fryday")}, "'Fryday'"),
        ({"window": Window([])}, "days is empty"),
        ({"window": Window(5)}, "days must be"),
        ({"window": Window(end="24:30")}, "end"),
    ],
)
def test_a_wrong_part_is_refused_by_name(given, named):
    blank = {"cron": None, "interval": None, "window": None, "timezone": "UTC", "anchor": 0}
    with pytest.raises(InvalidInput, match=named):
        make_timing(**blank | given)


@pytest.mark.parametrize("after", ["0001-01-01T00:00Z", "9999-12-31T23:59Z"])
def test_the_ends_of_the_calendar_raise_nothing(after):
    assert len(upcoming("@daily", after, "Asia/Tokyo")) == (after < "1")


def watch(walls, matches, is_fixed):
    """A fixed time fires when the clock first reaches or passes it, others whenever it shows."""
    ticks, highest = [], walls[0][1]
    for moment, wall in walls[1:]:
        passed = [highest + MINUTE * (n + 1) for n in range((wall - highest) // MINUTE)]
        if any(map(matches, passed if is_fixed else [wall])):
            ticks.append(moment)
        highest = max(highest, wall)
    return ticks


def random_cron(rng):
    def field(size, likely):
        step, some = rng.choice([1, 2, 7]), {rng.choice(likely), rng.randrange(size)}
        if rng.random() < 0.3:
            return f"*/{step}", range(0, size, step)
        return ",".join(map(str, some)), some

    (minute, minutes), (hour, hours) = field(60, [0, 15, 30, 59]), field(24, [0, 1, 2, 3, 23])
    days = rng.sample(range(7), rng.choice([4, 7]))
    return (
        {"cron": f"{minute} {hour} * * {','.join(DAYS[day] for day in days)}", "window": None},
        lambda wall: wall.minute in minutes and wall.hour in hours and wall.weekday() in days,
        "*" not in minute + hour,
    )


def random_window(rng):
    start, end, step = rng.randrange(96) * 15, rng.randrange(1440), rng.choice([7, 30, 60, 90])
    days = rng.sample(range(7), rng.choice([4, 7]))
    clocks = (f"{minutes // 60}:{minutes % 60:02}" for minutes in (start, end))

    def matches(wall):
        since = (wall.hour * 60 + wall.minute - start) % 1440
        opened = wall - since * MINUTE
        return since <= (end - start) % 1440 and since % step == 0 and opened.weekday() in days

    window = Window([DAYS[day] for day in days], *clocks, step * MINUTE)
    return {"cron": None, "window": window}, matches, True


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_next_times_agree_with_watching_the_clock_minute_by_minute(zone, day):
    rng, first = random.Random(zone + day), datetime.fromisoformat(day).replace(tzinfo=UTC)
    local = [(first + n * MINUTE).astimezone(ZoneInfo(zone)) for n in range(-1440, 2 * 1440)]
    assert local[0].utcoffset() != local[-1].utcoffset()
    walls = [(to_micros(when), when.replace(tzinfo=None)) for when in local]
    begin, end = walls[0][0], walls[-1][0]
    change = next(to_micros(when) for when in local if when.utcoffset() != local[0].utcoffset())

    def check(timing, expected):
        assert list(timing.between(begin + 1, end)) == expected, timing
        assert timing.latest(begin + 1, end, 3) == expected[-3:], timing
        for _ in range(20):
            asked = change + rng.choice([rng.randint(-1, 1), rng.randint(-9000, 9000) * SECOND])
            if later := [tick for tick in expected if tick > asked]:
                assert timing.next_after(asked) == later[0], (timing, asked)

    for make in [random_cron, random_cron, random_window] * 8:
        when, matches, is_fixed = make(rng)
        timing = make_timing(**when, interval=None, timezone=zone, anchor=0)
        check(timing, watch(walls, matches, is_fixed))
    step = rng.randint(1, 200)
    interval = make_timing(None, step * MINUTE, None, zone, begin)
    check(interval, [moment for moment, _ in walls[step::step]])
