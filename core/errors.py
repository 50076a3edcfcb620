"""The errors that Muster explains to the user, each with the exit status it leads to."""

import traceback


class MusterError(Exception):
    """A failure whose message names its cause, so it is shown without a traceback."""

    exit_status = 1


class ConfigError(MusterError):
    """The config or the command line is wrong, and trying again will not help."""

    exit_status = 2


class Fatal(MusterError):
    """A failure that handing the task out again would not mend."""


class BadValue(MusterError):
    """An env gave something that its spaces or the Gym API rule out."""


class DamagedFile(MusterError):
    """A stored file is missing, cut short, changed, or of another kind."""


def explain(error: BaseException) -> str:
    """Our own errors speak for themselves. For any other, the cause comes first and the traceback after."""
    if isinstance(error, MusterError):
        return str(error)
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}".rstrip()


def error_for(exit_status: int, cause: str) -> MusterError:
    """Raise again what another process reported."""
    return ConfigError(cause) if exit_status == ConfigError.exit_status else MusterError(cause)
