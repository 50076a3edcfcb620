"""What only the process that the user started can say of a run: its command, its config file and its git commit."""

import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from muster.core.config.code import hide_in_command

_GIT_SECONDS = 5


class Git(BaseModel):
    commit: str
    dirty: bool
    """Whether a tracked file differs from the commit, or a file of the run's code is not tracked."""


class Origin(BaseModel):
    command: list[str] = []
    config_file: str | None = None
    git: Git | None = None

    @classmethod
    def of(cls, folder: Path, config: str | None, files: Collection[str], secrets: Collection[str]) -> "Origin":
        path = str(folder.absolute() / config) if config else None
        command = hide_in_command(list(map(str, sys.argv)), secrets)  # runpy may put a Path there
        return cls(command=command, config_file=path, git=_git_state(folder, files))


def _git_state(folder: Path, files: Collection[str]) -> Git | None:
    """Return the state of the repository that a folder is in, or None if there is none, or no git."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        answer = subprocess.run(command, input=b"", capture_output=True, check=True, timeout=_GIT_SECONDS)
        return answer.stdout.decode(errors="replace")

    with suppress(OSError, subprocess.SubprocessError):
        commit = git("rev-parse", "--verify", "HEAD").strip()
        untracked = set(files) - set(git("ls-files", "-z", "--recurse-submodules").split("\0"))
        return Git(commit=commit, dirty=bool(untracked or git("status", "--porcelain", "--untracked-files=no")))
    return None
