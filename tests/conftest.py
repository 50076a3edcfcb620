import compileall

import pytest
import torch
from hypothesis import settings

from tests.support.runs import ROOT, Command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)  # on a busy machine, several threads spend their time waiting for each other


def pytest_configure(config):
    """Where PYTHONDONTWRITEBYTECODE is set, each of hundreds of processes would compile the source anew."""
    if not hasattr(config, "workerinput"):
        for folder in (*(path.parent for path in ROOT.glob("*/__init__.py")), ROOT / "tests" / "support"):
            compileall.compile_dir(folder, quiet=1)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """No test writes into the checkout, or sees the user's token."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MUSTER_TOKEN", raising=False)
    monkeypatch.delenv("MUSTER_TOKEN_FILE", raising=False)


@pytest.fixture
def muster(tmp_path):
    """Starts `muster ARGUMENTS...`. Whatever is still running when the test ends is killed."""
    commands = []

    def start(*arguments, **options):
        commands.append(Command(arguments, tmp_path, tmp_path / f"command-{len(commands)}.log", **options))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
