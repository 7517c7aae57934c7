"""The module name of a script that is run by its path, and so knows itself only as `__main__`."""

import os
import sys
from collections.abc import Collection
from pathlib import PurePath

MAIN = ("__main__", "__mp_main__")


def path_of(module: str) -> str | None:
    """The file of a module that was run by its path."""
    main = sys.modules.get(module) if module in MAIN else None
    path = getattr(main, "__file__", None)
    return os.path.abspath(path) if path and not getattr(main, "__spec__", None) else None


def importable_as(path: str) -> list[str]:
    """The names that a file has from each folder above it, shortest first."""
    parts = [part for part in PurePath(path).with_suffix("").parts[1:] if part != "__init__"]
    return [".".join(parts[-length:]) for length in range(1, len(parts) + 1)]


def module_name(path: str, modules: Collection[str]) -> str:
    """The name that `modules` has for a file or for its package. Failing that, its name within its packages."""
    names = importable_as(path)
    packages = {module.partition(".")[0] for module in modules}
    listed = [name for name in reversed(names) if name in modules]
    if known := listed or [name for name in names if name.partition(".")[0] in packages]:
        return known[0]
    folder, depth = os.path.dirname(path), -path.endswith("/__init__.py")
    while os.path.exists(f"{folder}/__init__.py") and not os.path.exists(f"{folder}/queue.toml") and folder != "/":
        folder, depth = os.path.dirname(folder), depth + 1
    return names[max(depth, 0)]
