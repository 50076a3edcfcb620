"""Writes what a project needs for `docker compose up`. Its Compose files are derived from Muster's own."""

import sys
from importlib import metadata
from pathlib import Path

from muster.core.system.versions import ROOT
from muster.entry.tools.wheel import write_wheel

CONFIG = "config.py"

_FROM_MUSTER = ("compose.yaml", "docker/compose.gpu.yaml", "docker/compose.external.yaml", "docker/entrypoint.py")
_REPLACEMENTS = {
    "trains CartPole": f"trains {CONFIG}",
    "from configs/, and the results go to runs/. See docs/docker.md.": "in this folder, and the results go to runs/.",
    "- ./configs:/muster/configs:ro\n    - ./runs:/muster/runs": "- .:/muster",
    "this checkout": "this folder",
    "docker/Dockerfile": "Dockerfile",
    "cartpole_ppo": CONFIG,
    "cartpole_external": CONFIG,
}
_PLAIN_FILES = {
    "requirements.txt": (
        "# The pip packages that your env needs, one a line. After a change, run: docker compose up --build\n"
        "# For a package that is on no index, put its wheel into docker/, and list it as ./docker/NAME.whl\n"
    ),
    "apt-packages.txt": (
        "# The Debian packages that your env needs, one a line. After a change, run: docker compose up --build\n"
        "# With git among them, each run's provenance.json has your commit.\n"
    ),
    ".dockerignore": (
        "# Only these go into the image, so that editing your code rebuilds nothing.\n"
        "*\n!apt-packages.txt\n!requirements.txt\n!docker/*.whl\n"
    ),
    ".gitignore": "runs/\nmlflow.db\n.env\n.venv/\n__pycache__/\n",
}


def write_compose_files(folder: Path) -> None:
    (folder / "docker").mkdir()
    files = dict(_PLAIN_FILES)
    for name in _FROM_MUSTER:
        files[name] = (ROOT / name).read_text("utf-8")
        for ours, theirs in _REPLACEMENTS.items():
            files[name] = files[name].replace(ours, theirs)
    dockerfile = (ROOT / "docker" / "Dockerfile.project").read_text("utf-8")
    files["Dockerfile"] = dockerfile.format(
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        torch=metadata.version("torch").partition("+")[0],
        wheel=write_wheel(folder / "docker").name,
    )
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8", newline="\n")
