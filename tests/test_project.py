"""What is shipped."""

import shutil
import subprocess
import sys
import zipfile

from muster.entry.tools.wheel import write_wheel
from tests.support.runs import ROOT

PACKAGES = [path.parent.name for path in ROOT.glob("*/__init__.py")]


def test_the_wheel_holds_every_source_file_and_nothing_generic(tmp_path):
    for name in (*PACKAGES, "docker"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "compose.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {f"muster/{path.relative_to(tmp_path).as_posix()}" for path in tmp_path.glob("*/**/*") if path.is_file()}

    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], check=True, capture_output=True)

    (wheel,) = (tmp_path / "dist").glob("muster_rl-*.whl")
    for each in (wheel, write_wheel(tmp_path)):  # the second is the one that a project gets
        shipped = {name for name in zipfile.ZipFile(each).namelist() if ".dist-info/" not in name}
        assert shipped == {*sources, "muster/compose.yaml"}


def test_the_quick_commands_do_not_import_torch():
    code = (
        "import sys, muster.entry.cli, muster.entry.api, muster.entry.launch.remote; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_image_gets_every_package():
    assert {f"!{name}" for name in PACKAGES} <= set((ROOT / ".dockerignore").read_text().split())
