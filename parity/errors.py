"""The kinds of failure that reach users as a message, never as a traceback."""


class UsageError(ValueError):
    """Bad usage or bad input, refused before any training. Exit status 2."""


class Unavailable(UsageError):
    """A public source could not be fetched."""


class RunFailed(RuntimeError):
    """Training crashed, was killed or stalled. Exit status 3."""


NO_WINDOWS = "Parity does not run on Windows, which lacks the process groups and signals that it needs. Use WSL 2."
