"""Import a user's Python file, and hash the source files that a program depends on."""

import ast
import inspect
import runpy
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from thinktwice.core.errors import ConfigError
from thinktwice.serialization.config import is_library_class
from thinktwice.serialization.registry import METHODS


def import_file(file: Path) -> ModuleType:
    """Run the Python `file`, which registers any methods in it, and return it as a module."""
    if not file.is_file():
        raise ConfigError(f"Cannot import {file}: there is no such file. Pass a .py file's path.")
    sys.path.append(str(file.resolve().parent))  # It may import the files beside it.
    module = ModuleType(f"users_{file.stem}")
    sys.modules[module.__name__] = module  # where its classes look up their annotations
    vars(module).update(runpy.run_path(str(file), run_name=module.__name__))
    return module


def load_from_file(file: Path, name: str) -> Any:
    """Run the Python `file`, and return its global variable `name`, or None if it has none."""
    return getattr(import_file(file), name, None)


def hash_method_source(name: str) -> dict[str, str]:
    """Return the hashes of the source of the registered method `name`. A built-in one has none."""
    method_class = METHODS.get(name)
    if method_class is None or is_library_class(method_class):
        return {}
    try:
        if method_class.__module__ == "__main__":  # The rest of a script may change between runs.
            return {name: sha256(inspect.getsource(method_class).encode()).hexdigest()}
        file = Path(inspect.getfile(method_class))
        return {file.name: sha256(file.read_bytes()).hexdigest(), **hash_imported_files(file)}
    except OSError, TypeError:  # It was defined interactively.
        return {}


def hash_imported_files(file: Path) -> dict[str, str]:
    """Return a hash by path of each local file that `file` imports, directly or indirectly."""
    root, paths = file.resolve().parent, [file.resolve()]
    for path in paths:  # The loop appends to `paths`.
        for stem in _list_import_stems(path, root):
            candidates = (stem.with_suffix(".py"), stem / "__init__.py")
            paths += [item for item in candidates if item.is_file() and item not in paths]
    return {
        path.relative_to(root, walk_up=True).as_posix(): sha256(path.read_bytes()).hexdigest()
        for path in paths[1:]
    }


def _list_import_stems(path: Path, root: Path) -> Iterator[Path]:
    """Yield the path, without a suffix, of each package and module that `path` may import."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                stem = path.parents[level - 1] if level else root
                names = f"{module}.{alias.name}".strip(".").split(".")
                for name in names if names[0] != "thinktwice" else ():
                    yield (stem := stem / name)
