"""A job runs the function that it was enqueued for, whatever decorates, redefines or starts it."""

import functools
import inspect
import subprocess
import sys
import textwrap
from datetime import date
from typing import TYPE_CHECKING

import pytest

import walq

if TYPE_CHECKING:
    from sqlite3 import Connection

TIMED = """
def timed(function):
    def call({0}):
        return function({0})
    return call
"""
FACTORY = """
def make(text):
    @walq.task
    def say():
        return text
    return say
"""


@pytest.fixture
def client():
    with walq.Client(":memory:") as client:
        walq.configure(client)
        yield client


@pytest.fixture
def python(tmp_path):
    """Writes files that import walq, and runs Python beside them. Gives its output, or the last line of its error."""

    def run(*arguments, cwd=".", **files):
        for name, text in files.items():
            (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True, parents=True)
            path.write_text("import walq\n" + textwrap.dedent(text))
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path / cwd, capture_output=True, text=True)
        return done.stderr.splitlines()[-1] if done.returncode else done.stdout.strip()

    return run


@pytest.mark.parametrize("parameters", ["*args, **kwargs", "user"])
def test_a_decorator_that_hides_the_name_is_refused_even_once(python, parameters):
    code = TIMED.format(parameters) + "@walq.task{}\n@timed\ndef welcome(user): ...\nprint(welcome.name)"
    said = python("-c", "import jobs", jobs=code.format(""))
    assert "InvalidOption: welcome: the decorator @timed hides its name" in said and "functools.wraps" in said
    assert python("-c", "import jobs", jobs=code.format("(name='hello')")) == "hello"


@pytest.mark.parametrize(
    "code",
    [
        "@walq.task\ndef send(): return 1\n@walq.task\ndef send(): return 2",
        "a = walq.task(lambda: 1)\nb = walq.task(lambda: 2)",
        FACTORY + "make('a'), make('b')",
        FACTORY + "make('a')\nimport other",
        "for n in range(2):\n    @walq.task\n    def send(n=n): return n",
        "class Mailer:\n    def send(self): ...\nwalq.task(Mailer().send), walq.task(Mailer().send)",
        FACTORY + "make('a')\nwalq.task(name='jobs.say')(lambda: 1)",
    ],
    ids=["def", "lambda", "factory", "factory in two modules", "loop", "method", "name"],
)
def test_a_module_cannot_give_two_functions_one_name(python, code):
    assert "are both named 'jobs." in python("-c", "import jobs", jobs=code, other="import jobs\njobs.make('b')")


def test_a_module_may_be_loaded_again_and_its_earlier_tasks_still_enqueue(python):
    jobs = FACTORY + "say = make(['one'])\n@walq.task(aliases=['old'])\ndef plain(): return 'one'"
    main = """
        import importlib, pathlib, sys, jobs
        walq.configure(walq.Client(":memory:"))
        earlier, path = [jobs.say, jobs.plain], pathlib.Path("jobs.py")
        path.write_text("\\n\\n" + path.read_text().replace("one", "two").replace("['old']", "[]"))
        importlib.reload(jobs)
        del sys.modules["jobs"]
        import jobs
        stored = [task.enqueue() for task in earlier]
        walq.Worker().drain()
        print([job.wait(0) for job in stored])
    """
    assert python("main.py", jobs=jobs, main=main) == "[['two'], 'two']"


def test_a_notebook_cell_may_be_run_again(python):
    main = """
        walq.configure(walq.Client(":memory:"))
        for n in range(2):
            exec(f"@walq.task\\ndef answer(): return {n}")
        job = answer.enqueue()
        walq.Worker().drain()
        print(job.wait(0))
    """
    assert python("main.py", main=main) == "1"


def test_a_task_that_was_displaced_at_run_time_cannot_be_enqueued(client):
    def make(text):
        return walq.task(name="say")(lambda: text)

    first, same = make("a"), make("a")
    first.prepare(), same.prepare()
    second = make("b")
    for stale in (first, same.using(priority=1)):
        with pytest.raises(walq.InvalidOption, match="both named 'say'"):
            stale.enqueue()
    job = second.enqueue()
    assert (walq.Worker().drain(), job.wait(0)) == (1, "b")


def test_a_factory_that_a_later_import_calls_again_is_no_reload(python):
    main = "import jobs\nfirst = jobs.make('a')\nimport other\nfirst.prepare()"
    assert "are both named 'jobs." in python("main.py", main=main, jobs=FACTORY, other="import jobs\njobs.make('b')")


def test_a_local_task_that_calls_a_helper_is_not_taken_for_a_wrapper():
    def helper(): ...

    @walq.task
    def relay(*args, **kwargs):
        helper()

    assert relay.name == f"{__name__}.relay"


def passing_on(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return call


def listing(function):
    @functools.wraps(function)
    def call(day, copies=1):
        return function("session", day) * copies

    return call


def with_session(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function("session", *args, **kwargs)

    return call


def with_signature(function):
    call, whole = with_session(function), inspect.signature(function)
    call.__signature__ = whole.replace(parameters=list(whole.parameters.values())[1:])
    return call


def ship(session: "Connection", day: date) -> str:
    return f"{session} {day.year}"


@pytest.mark.parametrize("wrapped", [listing(ship), passing_on(listing(passing_on(ship))), with_signature(ship)])
def test_a_wrapper_may_supply_a_parameter(client, wrapped):
    job = walq.task(group="{day}")(wrapped).enqueue(date(2030, 1, 1))
    walq.Worker().drain()
    assert (job.args, job.wait(0)) == ({"day": "2030-01-01"}, "session 2030")


@pytest.mark.parametrize("parameters", ["x", "x, loudly=False", "x, *, loudly=False"])
def test_a_wrapper_that_only_renames_parameters_keeps_the_functions_own(client, parameters):
    def year(day: date):
        return day.year

    wrapper = eval(f"lambda {parameters}: year(x)", {"year": year})
    job = walq.task(functools.wraps(year)(wrapper)).enqueue(day=date(2030, 1, 1))
    walq.Worker().drain()
    assert job.wait(0) == 2030


def test_a_wrapper_that_does_not_say_what_it_supplies_is_named(client):
    @walq.task
    @with_session
    def pack(session: walq.Client, order: int): ...

    with pytest.raises(walq.InvalidArguments, match=r"'order'.*decorator @with_session.*__signature__"):
        pack.enqueue(1)
    with pytest.raises(walq.ConfigError, match=r"'session'.*Client has no JSON form.*decorator @with_session"):
        walq.Worker().drain()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_lazy_annotations_may_name_what_is_defined_later(python):
    main = """
        import dataclasses, functools, django
        from django.conf import settings
        settings.configure(TASKS={"default": {"BACKEND": "walq.contrib.django.WalqBackend"}})
        django.setup()
        tasks = __import__("django_tasks" if django.VERSION < (6,) else "django.tasks", fromlist=["task"])
        walq.configure(walq.Client(":memory:"))

        def logged(function):
            return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

        @walq.task
        def first(order: Order) -> list[Order]: return [order]

        @walq.task
        @logged
        def second(order: Order | None) -> Order: return order

        @tasks.task
        def third(order: OnlyForTypeCheckers): return order

        @dataclasses.dataclass
        class Order:
            id: int

        stored, result = [first.enqueue(Order(1)), second.enqueue(Order(2))], third.enqueue(3)
        walq.Worker().drain()
        result.refresh()
        print(*[job.wait(0) for job in stored], result.return_value)
    """
    assert python("main.py", main=main) == "[Order(id=1)] Order(id=2) 3"


SCRIPT = """
@walq.task
def report(): ...

if __name__ == "__main__":
    {}
    print(report.enqueue().task)
"""


@pytest.mark.parametrize(
    ("script", "packages", "modules", "name"),
    [
        ("jobs", [], ["jobs"], "jobs"),
        ("jobs", ["."], [], "jobs"),
        ("shop/jobs", [], ["shop.jobs"], "shop.jobs"),
        ("shop/jobs", ["shop"], ["jobs"], "jobs"),
        ("src/shop/jobs", [], ["shop.app"], "shop.jobs"),
        ("shop/mail/jobs", ["shop", "shop/mail"], ["app"], "shop.mail.jobs"),
        ("shop/__init__", [], [], "shop"),
    ],
)
def test_a_script_names_its_tasks_as_workers_do(python, tmp_path, script, packages, modules, name):
    (tmp_path / "queue.toml").write_text(f"modules = {modules}")
    files = {f"{package}/__init__": "" for package in packages} | {script: SCRIPT.format("")}
    assert python(f"{script}.py", **files) == f"{name}.report"


def test_a_script_whose_name_proves_wrong_cannot_enqueue(python, tmp_path):
    files = {
        "tools/jobs": SCRIPT.format(f"walq.configure({str(tmp_path / 'queue.toml')!r})"),
        "app": "import tools.jobs",
    }
    (tmp_path / "queue.toml").write_text('modules = ["tools.jobs"]')
    assert "workers know this task as tools.jobs.report" in python("jobs.py", cwd="tools", **files)
    (tmp_path / "queue.toml").write_text('modules = ["app"]')
    assert python("-c", "import walq; print(walq.Worker().drain())") == "0"
    assert "python -m tools.jobs" in python("tools/jobs.py")
    assert python("-m", "tools.jobs") == "tools.jobs.report"


def test_a_django_task_in_a_script_is_named_as_workers_know_it(python, tmp_path):
    (tmp_path / "queue.toml").write_text('modules = ["jobs"]')
    jobs = """
        import django.conf
        django.conf.settings.configure(TASKS={"default": {"BACKEND": "walq.contrib.django.WalqBackend"}})
        django.setup()
        tasks = __import__("django_tasks" if django.VERSION < (6,) else "django.tasks", fromlist=["task"])

        @tasks.task
        def report(): ...

        report.enqueue().refresh()
        print(*[job.task for job in walq.get_client().jobs()])
    """
    assert python("jobs.py", jobs=jobs) == "jobs.report"
