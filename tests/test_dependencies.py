"""pyproject.toml declares what we import, so no package reaches us only through another."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
EXCLUDED_EXTRAS = {
    "thinktwice": {"dev", "benchmarks"},
    "tests": {"benchmarks"},
    "benchmarks": set(),
}


def get_package_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def list_imports(directory):
    for file in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize("directory", EXCLUDED_EXTRAS)
def test_every_imported_package_is_declared(directory):
    extras = (
        extra for name in EXTRAS.keys() - EXCLUDED_EXTRAS[directory] for extra in EXTRAS[name]
    )
    declared = set(map(get_package_name, [*PROJECT["dependencies"], *extras]))
    installed = packages_distributions()
    undeclared = [
        module
        for module in set(list_imports(directory))
        - sys.stdlib_module_names
        - EXCLUDED_EXTRAS.keys()
        if declared.isdisjoint(map(get_package_name, installed.get(module, [module])))
    ]
    assert undeclared == []
