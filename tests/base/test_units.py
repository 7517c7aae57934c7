"""Durations, sizes, rates and templates, as people write them and as a fuzzer does."""

from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from walq.base.units import MAX_SECONDS, Rate, format_duration, parse_duration, parse_rate, parse_size
from walq.options.templates import Template

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=["too_slow"])
anything = st.one_of(
    st.text("0123456789./ -+emshdwkgbi\t\n\0٣²", max_size=12),
    st.text(max_size=20),
    st.floats(),
    st.integers(),
    st.timedeltas(),
    st.sampled_from([None, True, b"5s", [5], {}, 10**400]),
)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("500ms", 0.5),
        ("90s", 90),
        ("1h30m", 5400),
        (" 1H 30M ", 5400),
        ("7d", 604800),
        ("2 weeks", 1209600),
        ("1.5 minutes", 90),
        (".5", 0.5),
        (0, 0),
        (2.5, 2.5),
        (timedelta(minutes=2), 120),
        ("36500d", MAX_SECONDS),
    ],
)
def test_durations(written, seconds):
    assert parse_duration(written) == seconds


@pytest.mark.parametrize(
    "written",
    ["", "soon", "-1s", "1h30", "5 parsecs", "1,5s", "1e3", "nan", "36501d", -1, True, None, float("nan"), 1e300],
)
def test_a_bad_duration_is_refused_and_quoted(written):
    with pytest.raises(ValueError, match="duration") as refusal:
        parse_duration(written)
    assert repr(written) in str(refusal.value)


def test_sizes():
    written = [1000, "1000", "1kb", "512MB", " 512 mib ", "1.5G"]
    assert [parse_size(size) for size in written] == [1000, 1000, 1024, 2**29, 2**29, 3 * 2**29]


@pytest.mark.parametrize("written", [0, -1, "0MB", "MB", "5 lots", "1GB2MB", 1.5, True])
def test_a_bad_size_is_refused(written):
    with pytest.raises(ValueError, match=r"is not a size.*512MB"):
        parse_size(written)


def test_rates():
    written = ["100/m", " 5 / 10S ", "1/hour", "3/500ms"]
    assert [parse_rate(rate) for rate in written] == [Rate(100, 60), Rate(5, 10), Rate(1, 3600), Rate(3, 0.5)]


@pytest.mark.parametrize("written", ["100", 100, "0/s", "-1/s", "1.5/s", "5/0s", "5/", "/m", "5/fortnight"])
def test_a_bad_rate_is_refused(written):
    with pytest.raises(ValueError, match=r"is not a rate.*100/m"):
        parse_rate(written)


@pytest.mark.parametrize(
    ("parse", "sane"),
    [
        (parse_duration, lambda seconds: type(seconds) is float and 0 <= seconds <= MAX_SECONDS),
        (parse_size, lambda size: type(size) is int and size > 0),
        (parse_rate, lambda rate: rate.count > 0 and 0 < rate.window <= MAX_SECONDS),
    ],
    ids=["duration", "size", "rate"],
)
@seeded
@given(value=anything)
def test_any_value_is_parsed_or_refused_in_a_short_message(parse, sane, value):
    try:
        parsed = parse(value)
    except ValueError as refusal:
        assert parse.__name__.removeprefix("parse_") in str(refusal) and len(str(refusal)) < 200
    else:
        assert sane(parsed)


@seeded
@given(st.lists(st.integers(0, 999), min_size=5, max_size=5), st.sampled_from(["", " "]), st.booleans())
def test_a_duration_in_parts_agrees_with_timedelta(counts, space, shout):
    text = space.join(f"{count}{space}{unit}" for count, unit in zip(counts, ["d", "h", "m", "s", "ms"], strict=True))
    names = ["days", "hours", "minutes", "seconds", "milliseconds"]
    expected = timedelta(**dict(zip(names, counts, strict=True))).total_seconds()
    assert parse_duration(text.upper() if shout else text) == pytest.approx(expected, abs=1e-6)


@seeded
@given(st.floats(0, MAX_SECONDS))
def test_a_shown_duration_reads_back_nearly_equal(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.001)


def test_a_template_takes_parameters_and_their_fields():
    arguments = {"user": {"id": 7, "tags": {"b": 1, "a": None}}, "kind": "{user}"}
    assert Template("{kind}:{ user.id }:{{x}}").fill(arguments) == "{user}:7:{x}"
    assert Template("{user.tags}").fill(arguments) == '{"a":null,"b":1}'
    with pytest.raises(ValueError, match=r"the arguments have no user\.__class__"):
        Template("{user.__class__}").fill(arguments)


@pytest.mark.parametrize("text", ["{}", "{0}", "{a!r}", "{a:>9}", "{a[0]}", "{a.}", "{a", "a}", "{b}"])
def test_a_bad_template_is_refused(text):
    with pytest.raises(ValueError):
        Template(text, ["a"])


@seeded
@given(st.text("{}ab.:![] 0", max_size=10), st.text(max_size=5) | st.integers() | st.just({"b": 1}))
def test_any_template_gives_a_storable_key_or_is_refused(text, value):
    try:
        key = Template(text, ["a"]).fill({"a": value})
    except ValueError as refusal:
        assert str(refusal)
    else:
        assert key and "\0" not in key


@seeded
@given(st.lists(st.sampled_from(["{a}", "{b}", "{{", "}}", "x", "-"]), min_size=1), st.text("{}a.é", min_size=1))
def test_plain_templates_agree_with_str_format(parts, value):
    text = "".join(parts)
    assert Template(text, ["a", "b"]).fill({"a": value, "b": 5}) == text.format(a=value, b=5)
