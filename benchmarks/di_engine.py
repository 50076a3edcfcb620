"""Tries DI-engine's stock configs for the algorithms and envs that Muster translates.

    pip download --no-deps di-engine==0.5.3
    python -m benchmarks.di_engine DI_engine-0.5.3-py3-none-any.whl

The files are Python and are run, as any config is. Their envs need the atari, box2d and mujoco extras.
"""

import argparse
import contextlib
import io
import re
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from pathlib import Path

from muster.core.config.di_engine.envs import ENVS
from muster.core.config.di_engine.policies import POLICIES
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError, MusterError
from muster.entry import train
from muster.entry.tools.check import shortened
from muster.policy.runtime.experiment import Experiment


def stock_configs(folder: Path) -> list[Path]:
    """Found by their text, since the files for other algorithms may import DI-engine."""
    found = []
    for path in sorted(folder.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        types = set(re.findall(r"\btype\s*=\s*['\"](\w+?)(?:_command)?['\"]", text))
        if re.search(r"^main_config\s*=", text, re.MULTILINE) and types & POLICIES.keys() and types & set(ENVS):
            found.append(path)
    return found


def outcome(path: Path, how: str, scratch: Path) -> tuple[str, str]:
    """Whether the file passed, was refused when it was loaded, or failed after that; and the message."""
    source = ConfigSource.of(path)
    try:
        experiment = Experiment.parse(source.load().config)
    except ConfigError as error:
        return "refused", str(error)
    if how == "check":
        command = [sys.executable, "-m", "muster.entry", "check", str(path)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=scratch, check=False)
        return ("failed", result.stderr) if result.returncode else ("passed", "")
    if how == "serial":
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                train(shortened(source, experiment).load().config, dir=Path(tempfile.mkdtemp(dir=scratch)), serial=True)
        except MusterError as error:
            return "failed", str(error)
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="DI-engine's wheel, or a folder that holds its files")
    parser.add_argument(
        "--how",
        choices=["check", "serial", "load"],
        default="check",
        help="`muster check` on each file; the same short run in this process; or only loading and validating",
    )
    arguments = parser.parse_args()
    counts = dict.fromkeys(["passed", "refused", "failed"], 0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.source.resolve()
        if zipfile.is_zipfile(folder):
            with zipfile.ZipFile(folder) as wheel:
                wheel.extractall(folder := Path(scratch) / "wheel")
        if not (paths := stock_configs(folder)):
            parser.error(f"{arguments.source} holds no DI-engine configs. Give the wheel, or the folder it unpacks to.")
        for path in paths:
            result, message = outcome(path, arguments.how, Path(scratch))
            counts[result] += 1
            print(f"{result:8}{path.relative_to(folder)}\n{textwrap.indent(message, ' ' * 10)}".rstrip(), flush=True)
    print(f"Of {len(paths)} files, " + ", ".join(f"{count} {result}" for result, count in counts.items()) + ".")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
