"""One system in a folder of its own: starting its workers, and checking what they did."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import psutil

from .handlers import CAPACITY, Ledger
from .systems import Handler, System, Workers

S = TypeVar("S", bound=System)

_ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 120.0
_MODULE = """\
from benchmarks import handlers
from {source} import {imported}

handlers.attach({ledger!r})
app = {declare}(handlers.{handler})
"""


class Invalid(Exception):
    """The work was not done properly, so its speed means nothing."""


class Skipped(Exception):
    """The case cannot be run here."""


class Running:
    """A worker command and its descendants."""

    def __init__(self, command: list[str], folder: Path, log: Path, environment: dict[str, str]) -> None:
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def tree(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._process.poll() is not None:
                raise self._invalid(f"the workers exited with status {self._process.returncode}")
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def until(self, condition: Callable[[], object]) -> None:
        if not self.within(TIMEOUT, condition):
            raise self._invalid(f"some jobs had not run after {TIMEOUT:.0f} s")

    def stop(self) -> None:
        self._process.terminate()
        try:
            status = self._process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise self._invalid("the workers did not stop") from None
        if status:
            raise self._invalid(f"the workers stopped with status {status}")

    def kill(self) -> None:
        if self._process.poll() is None:
            for process in self.tree():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    def _invalid(self, problem: str) -> Invalid:
        return Invalid(f"{problem}\n{self._log.read_text(errors='replace')[-2000:]}".rstrip())


class Trial(Generic[S]):
    """Whatever is put on `stack` ends with the trial."""

    def __init__(self, kind: type[S], parent: Path, stack: ExitStack, scale: float) -> None:
        self.stack, self._scale = stack, scale
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))).resolve()
        # In memory, so that the ledger adds nothing to the disk's syncs.
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="walq-bench-"))  # noqa: SIM115
        file.truncate(Ledger.SIZE)
        self.ledger = Ledger(file.name)
        self.system = kind(str(self.folder))
        stack.callback(self.system.close)
        self.system.open()
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (self.folder, _ROOT)))}

    def scaled(self, count: int) -> int:
        """How many jobs to use in place of `count`. A rate needs more than a few."""
        return max(round(count * self._scale), min(count, 20))

    def write_module(self, handler: Handler, declare: Callable[[Handler], object] | None = None) -> str:
        """The name of a module, in the folder, that declares the handler."""
        name = handler.__name__
        module = f"app_{name}"
        source, imported, call = type(self.system).__module__, "SYSTEM", f"SYSTEM({str(self.folder)!r}).declare"
        if declare:
            source, imported, call = declare.__module__, declare.__name__, declare.__name__
        text = _MODULE.format(source=source, imported=imported, declare=call, ledger=self.ledger.path, handler=name)
        (self.folder / f"{module}.py").write_text(text)
        return module

    @contextmanager
    def start(self, workers: Workers) -> Iterator[Running]:
        module = self.write_module(workers.handler, workers.declare)
        command = self.system.command(workers, module)
        running = Running(command, self.folder, self.folder / f"{module}.log", self.environment)
        try:
            yield running
        finally:
            running.kill()

    def check_ran(self, count: int, times: int = 1) -> None:
        """The first `count` jobs ran exactly `times` each, and no other job ran."""
        expected = bytes([times]) * count + bytes(CAPACITY - count)
        if (runs := self.ledger.runs.tobytes()) != expected:
            wrong = [number for number in range(CAPACITY) if runs[number] != expected[number]]
            first = wrong[0]
            raise Invalid(f"job {first} ran {runs[first]} times, not {expected[first]}; {len(wrong)} such in all")

    def check_unfinished(self, expected: int) -> None:
        if (found := self.system.unfinished()) != expected:
            raise Invalid(f"the queue holds {found} unfinished jobs, not {expected}")
