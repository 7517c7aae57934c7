"""A cron rule, a line or a setting that cannot mean what it says is named, with its cure."""

import resource
import subprocess

import pytest

import walq

from ..support.harness import BIN


@pytest.mark.parametrize(
    ("rule", "cure"),
    [
        ("*/120 * * * *", r"minute, a step of 120 .*walq\.Every"),
        ("0 1,0-23/36 * * *", "hour, a step of 36"),
        ("*/90 * * * * *", "second, a step of 90"),
        ("0 0 */45 * *", "day of the month, a step of 45"),
        ("0 0 1 */18 *", "month, a step of 18"),
        ("0 0 * * */14", "day of the week, a step of 14"),
        ("0 0 * * SAT-SUN", "sat-sun runs backwards; write sat,sun$"),
        ("0 0 * * 7-2", "write sun,mon,tue$"),
        ("0 22-4/2 * * *", "write 22,0,2,4$"),
        ("0 0 1 nov-feb *", "write nov,dec,jan,feb$"),
        ("0 0 12 ? * mon", r"day of the month, write \* in place of \?"),
        ("0 0 * * monday", "'monday' is not allowed; use 0 to 6, or sun to sat"),
        ("0 24 * * *", "hour, '24' is not allowed; use 0 to 23"),
        ("*/0 * * * *", r"minute, '\*/0' is not allowed"),
        ("0 0 15W * *", "'15w' is not allowed"),
        ("0 0 12 * * ? 2030", "no year; it has 7"),
        ("0 0 30 2 *", "never due"),
        ("CRON_TZ=UTC 0 3 * * *", "as timezone"),
        ("@every 5m", r"walq\.Every"),
        ("@dayly", "did you mean '@daily'"),
        ("@reboot", "on_worker_start"),
    ],
)
def test_a_bad_cron_rule_is_explained(rule, cure):
    with pytest.raises(walq.InvalidOption, match=cure):
        walq.Cron(rule)


@pytest.mark.parametrize("rule", ["*/60 */24 * * *", "*/45 * * * 6-7", "0 0 l * *", "0 0 * * 5l,mon#2", "0 0 29 2 *"])
def test_an_unusual_cron_rule_that_means_what_it_says_is_taken(rule):
    assert walq.Cron(rule).timing.cron == rule


def test_a_line_without_end_is_refused_in_bounded_memory(sqlite_project):
    sqlite_project.write("@walq.task\ndef echo(text: str): ...")
    with open("/dev/zero") as endless:
        done = subprocess.run(
            [BIN / "walq", "enqueue", "jobs.echo", "-"],
            cwd=sqlite_project.folder,
            stdin=endless,
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        )
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    assert "line 1: it is over the limit of 16 MiB" in line


@pytest.mark.parametrize("database", ["postgresql://app:kw4x@/shop", "sqlite:///a", "queue.db", ":memory:"])
def test_a_database_is_not_taken_for_a_config_file(database, monkeypatch):
    monkeypatch.setenv("WALQ_CONFIG", database)
    for use in (walq.configure, walq.Client.from_config, lambda _: walq.get_client()):
        with pytest.raises(walq.ConfigError, match=r"not a database.*walq\.configure\(walq\.Client\(") as refusal:
            use(database)
        assert "kw4x" not in str(refusal.value)
