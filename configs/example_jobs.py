"""Example tasks, which analyse the source of Python's standard library a few files at a time."""

import ast
import random
import sysconfig
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import structlog

import walq

log = structlog.get_logger()


@dataclass
class Analysis:
    lines: int
    functions: int
    compressed_bytes: int


@walq.task(max_attempts=3)
def analyse(path: str) -> Analysis:
    """Parse and compress one Python file. The result is stored with the job."""
    source = Path(path).read_bytes()
    functions = sum(isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) for node in ast.walk(ast.parse(source)))
    analysis = Analysis(len(source.splitlines()), functions, len(zlib.compress(source, 9)))
    log.info("analysed", file=Path(path).name, **asdict(analysis))
    return analysis


@walq.task
def sample(count: int) -> None:
    """Enqueue `count` files, all or none. queue.toml runs this on a schedule."""
    files = list(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    walq.enqueue_many(analyse.prepare(str(file)) for file in random.sample(files, count))
