"""The errors that Muster explains to the user, each with the exit status it leads to."""

import errno
import signal
import traceback

_MACHINE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ESTALE, errno.EMFILE, errno.ENFILE)


class MusterError(Exception):
    """A failure whose message names its cause, so it is shown without a traceback."""

    exit_status = 1


class ConfigError(MusterError):
    """The config or the command line is wrong, and trying again will not help."""

    exit_status = 2


class Fatal(MusterError):
    """A failure that handing the task out again would not mend."""


class MachineFault(Fatal):
    """The machine or its operator ended the run, as with a full disk. It says nothing about the run's settings."""


class NotFinite(MusterError):
    """Learning from a batch gave NaN or infinite numbers."""


class BadValue(MusterError):
    """An env gave something that its spaces or the Gym API rule out."""


class DamagedFile(MusterError):
    """A stored file is missing, cut short, changed, or of another kind."""


def explain(error: BaseException) -> str:
    """Describe an error: a `MusterError` by its message alone, and any other with its traceback after it."""
    if isinstance(error, MusterError):
        return str(error)
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}".rstrip()


def is_machine_fault(error: BaseException) -> bool:
    """Return whether the machine is to blame for the error, so that the same settings could succeed elsewhere."""
    is_disk_error = isinstance(error, OSError) and error.errno in _MACHINE_ERRORS
    return is_disk_error or isinstance(error, MachineFault | DamagedFile | ConnectionError)


def refuse_exit(error: SystemExit, context: str) -> BaseException:
    """Return the error to raise when the user's code calls `sys.exit` while it is being loaded."""
    if error.code == 128 + signal.SIGTERM:  # the command itself was told to end
        return error
    return ConfigError(
        f"{context}: it exits with {error.code!r}, as sys.exit and argparse do. "
        'Put that under `if __name__ == "__main__":`, and change settings with --set KEY=VALUE.'
    )


def error_for(exit_status: int, cause: str) -> MusterError:
    """Return the exception for a failure that another process reported."""
    return ConfigError(cause) if exit_status == ConfigError.exit_status else MusterError(cause)
