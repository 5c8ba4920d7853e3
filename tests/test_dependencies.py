"""The source uses only its libraries' stable interfaces."""

import ast
import subprocess
import sys
import warnings
from importlib import import_module
from pathlib import Path

import pytest

import flashmlp
from flashmlp import cli


def find_imported_names(package):
    names = set()
    for path in Path(flashmlp.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names=aliases):
                    names.update(alias.name for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases):
                    names.update(f"{module}.{alias.name}" for alias in aliases)
    return sorted(name for name in names if name.split(".")[0] == package)


def is_public(qualified_name):
    module_name, _, name = qualified_name.rpartition(".")
    exported_names = getattr(import_module(module_name), "__all__", [name]) if module_name else [name]
    return "._" not in qualified_name and name in exported_names


def test_only_public_scikit_learn_names_are_imported():
    names = find_imported_names("sklearn")
    assert "sklearn.base.BaseEstimator" in names
    assert [name for name in names if not is_public(name)] == []


def test_only_the_stable_narwhals_namespace_is_imported():
    assert {".".join(name.split(".")[:3]) for name in find_imported_names("narwhals")} == {"narwhals.stable.v2"}


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_deprecation_warning_is_an_error_in_commands_and_subprocesses(category, monkeypatch):
    monkeypatch.setattr(cli, "run_command", lambda arguments: warnings.warn("deprecated", category, stacklevel=1))
    with pytest.raises(category):
        cli.main([])
    script = f"import warnings; warnings.warn('deprecated', {category.__name__})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 1
