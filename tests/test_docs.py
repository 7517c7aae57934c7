"""The examples in README.md and docs/*.md are run. Every page follows this convention.

A page gets a temporary folder, which starts with a queue.toml that says only `modules = []`. Its fenced blocks
then become one program, example.py, that has the page's own line numbers:

- A block whose first line is a comment naming a file, like `# jobs.py` or `# queue.toml`, is written to that file
  at that point. A Python file must compile, and runs only if something imports it: show code that needs a server so.
- Any other `python` block runs, sharing its names with the earlier ones. It shows what it gives with `assert`.
- A block fenced as `sh run` runs under `bash -e`, with walq's commands on the path. A plain `sh` block is only shown.
- Every `toml` block must load as a queue.toml. It may leave out `modules`, and each `${VARIABLE}` is set for it.
  One that names another file, like `# pyproject.toml`, need only be TOML.

Relative links must lead to a file.
"""

import os
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from walq import config, options
from walq.config import schedules

from .support.harness import BIN

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    line: int
    language: str
    text: str
    file: str | None


def blocks(page):
    text = page.read_text()
    for fence in FENCE.finditer(text):
        body = textwrap.dedent(fence[3])
        named = re.match(r"# (\w[\w/-]*\.\w+)\n", body)
        yield Block(text.count("\n", 0, fence.start(3)), fence[2].strip(), body, named and named[1])


def statements(block):
    if block.file:
        path = f"__import__('pathlib').Path({block.file!r})"
        return [f"{path}.parent.mkdir(parents=True, exist_ok=True); {path}.write_text({block.text!r})"]
    if block.language == "sh run":
        return [f"__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {block.text!r}], check=True)"]
    return block.text.splitlines() if block.language == "python" else []


def run_page(page, folder):
    lines = []
    for block in blocks(page):
        if block.language == "python" and block.file:
            compile("\n" * block.line + block.text, page, "exec")
        lines += [""] * (block.line - len(lines)) + statements(block)
    (folder / "queue.toml").write_text("modules = []\n")
    (folder / "example.py").write_text("\n".join(lines) + "\n")
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    program = [sys.executable, "example.py"]
    return subprocess.run(program, cwd=folder, env=environment, capture_output=True, text=True, timeout=100)


def pages_with(wanted):
    pages = [page for page in PAGES if any(map(wanted, blocks(page)))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with(lambda block: block.language in ("python", "sh run"))
def test_examples_run(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, f"line numbers in example.py are those of {page.name}\n{done.stdout}{done.stderr}"


def test_a_wrong_example_fails_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\n# one.py\nx = 1\n```\nText.\n```python\nimport one\nassert one.x == 2\n```\n")
    done = run_page(page, tmp_path)
    assert done.returncode == 1
    assert "line 8" in done.stderr and "AssertionError" in done.stderr


@pages_with(lambda block: block.language == "toml")
def test_toml_examples_load(page, tmp_path, monkeypatch):
    for block in blocks(page):
        if block.language != "toml":
            continue
        keys = tomllib.loads(block.text)
        if block.file is None or Path(block.file).name == "queue.toml":
            for variable in re.findall(r"\$\{(\w+)\}", block.text):
                monkeypatch.setenv(variable, str(tmp_path / "queue.db"))
            path = tmp_path / f"line-{block.line}.toml"
            path.write_text(block.text if "modules" in keys else f"modules = []\n{block.text}")
            config.load_config(path)


def test_relative_links_lead_to_files():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", FENCE.sub("", page.read_text()))
        if not (page.parent / target).exists()
    ]
    assert broken == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("config.md", [*config.FIELDS, *config.POOL_FIELDS, *schedules.RULE_FIELDS]),
        ("options.md", [*options.TASK_FIELDS, *options.JOB_FIELDS]),
    ],
)
def test_reference_pages_name_every_setting(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if not re.search(rf"`\[*{name}\b", text)] == []


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w*/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    folders = (ROOT, ROOT / "walq", ROOT / "walq/worker", ROOT / "tests")
    assert len(paths) > 50
    assert [path for path in paths if not any(any(folder.glob(path.rstrip("/"))) for folder in folders)] == []
