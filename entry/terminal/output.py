"""A file that a command makes for the user: it appears whole or not at all, and never in another's place."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra


@contextmanager
def new_file(path: Path, suffixes: Collection[str] | None) -> Iterator[Path]:
    """Yield a draft to write, which moves to `path` if the block succeeds. With no `suffixes`, it is a folder."""
    if suffixes is not None and path.suffix.lower() not in suffixes:
        raise ConfigError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    with ExitStack() as stack:
        try:
            _refuse_existing(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".muster-", dir=path.parent))
            draft = Path(scratch, path.name).absolute()
            if suffixes is None:
                draft.mkdir()
            else:
                draft.touch()
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        yield draft
        _refuse_existing(path)
        draft.rename(path)


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists already, and was left as it is. Remove it, or choose another name.")


def new_picture(path: Path | None) -> AbstractContextManager[Path | None]:
    if path is None:
        return nullcontext()
    require_extra("plot", "matplotlib")
    return new_file(path.expanduser(), (".png", ".svg", ".pdf"))


def new_dataset(path: Path | None) -> AbstractContextManager[Path | None]:
    if path is None:
        return nullcontext()
    require_extra("minari", "minari", "h5py", "PIL")
    return new_file(path.expanduser(), None)
