"""The `python -m benchmarks.file_queue` command: FileQueue beside the npm package file-queue. Needs Node and npm."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from walq.maildir import FileQueue

from . import report
from .cases import Target
from .rounds import Row
from .trial import Invalid

_PEER = "file-queue@0.3.0"
_METHOD = (
    "One consumer pops a backlog, one message at a time. Each message carries its number and 100 bytes "
    "of text, and was pushed by file-queue. Neither side syncs a pop, and start-up is not timed. file-queue lists the "
    "folder for every pop, so the ratio grows with the backlog. Sides take turns; figures are medians."
)
_PROGRAM = """
const [path, count] = [process.argv[1], Number(process.argv[2])];
const call = require("util").promisify((method, ...rest) => queue[method](...rest));
const queue = new (require("file-queue").Queue)({path, persistent: false}, async () => { %s });
"""
_FILL = 'for (let n = 0; n < count; n++) await call("push", {n, text: "x".repeat(100)});'
_DRAIN = """
const numbers = [], start = performance.now();
while (numbers.length < count) numbers.push((await call("pop")).n);
console.log(JSON.stringify([(performance.now() - start) / 1000, numbers]));
"""

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _node(code: str, home: str, path: str, count: int) -> bytes:
    return subprocess.check_output(["node", "-e", _PROGRAM % code, path, str(count)], cwd=home)


def _round(side: str, home: str, count: int) -> float:
    with tempfile.TemporaryDirectory(dir=home) as path, FileQueue(path) as queue:
        _node(_FILL, home, path, count)
        os.sync()
        if side == "walq":
            start = time.perf_counter()
            numbers = [queue.pop(0)["n"] for _ in range(count)]
            seconds = time.perf_counter() - start
        else:
            seconds, numbers = msgspec.json.decode(_node(_DRAIN, home, path, count))
        if sorted(numbers) != list(range(count)) or not queue.is_idle():
            raise Invalid(f"{side} did not pop each message exactly once")
    return count / seconds


@app.command()
def main(
    count: Annotated[int, typer.Option(min=1, help="Messages in the backlog.")] = 10_000,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each side takes.")] = 3,
    folder: Annotated[Path, typer.Option(help="Where the queues go. Use a real disk.")] = Path("build/bench"),
) -> None:
    """Measure draining a maildir. A missed target is only reported."""
    folder.mkdir(parents=True, exist_ok=True)
    figures: dict[str, list[float]] = {"walq": [], _PEER: []}
    with tempfile.TemporaryDirectory(dir=folder.resolve()) as home:
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", home, _PEER], check=True)
        for turn in range(rounds):
            for side in reversed(figures) if turn % 2 else figures:
                figures[side].append(_round(side, home, count))
    row = Row("maildir", f"drain {count:,} files", "messages/s", Target(2), figures["walq"], _PEER, figures[_PEER])
    Console(highlight=False, width=120).print(report.table([row]))
    typer.echo(f"method: {_METHOD} Rounds: {rounds}.")


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.file_queue")
