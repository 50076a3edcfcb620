"""The shape of the source, and of what is shipped."""

import ast
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.runs import ROOT

MAY_IMPORT = {
    "core": set(),
    "configs": {"entry", "policy"},
    "policy": {"core"},
    "commander": {"core"},
    "collector": {"policy", "core"},
    "learner": {"policy", "core"},
    "coordinator": {"commander", "policy", "core"},
    "entry": {"coordinator", "collector", "learner", "policy", "core"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" if hasattr(node, "module") else name.name for name in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    banned = {
        "core": {"torch"},
        "policy": {"flask", "requests"},
        "commander": {"flask", "requests", "torch", "threading", "time", "os", "pathlib", "random"},
    }
    for path in (ROOT / package).rglob("*.py"):
        for top, *rest in (name.split(".") for name in imports(path)):
            assert top not in banned.get(package, ()), path
            assert top != "muster" or rest[0] in {package, *MAY_IMPORT[package]}, path


def test_the_wheel_holds_every_source_file_and_nothing_generic(tmp_path):
    for name in MAY_IMPORT:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {f"muster/{path.relative_to(tmp_path).as_posix()}" for path in tmp_path.glob("*/**/*") if path.is_file()}

    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], check=True, capture_output=True)

    (wheel,) = (tmp_path / "dist").glob("muster_rl-*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources


def test_the_quick_commands_do_not_import_torch():
    code = "import sys, muster.entry.cli, muster.entry.launch.remote, muster.entry.terminal.display; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
