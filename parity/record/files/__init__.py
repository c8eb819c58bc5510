"""Watches the files that a script writes and reads, and does for an isolated start what its view cannot.

It is installed in every Python process of the command, with or without torch.
"""

from __future__ import annotations

import os
import sys
import traceback

from ..config import FilesConfig
from ..guard import Guard
from . import libraries
from .journal import Journal
from .redirection import Redirection, mend_renames
from .shadow import Shadow

_ESCAPED = "a scheduler or server started it outside Parity's isolation. Set PARITY_ISOLATION=copy"


def install(config: FilesConfig) -> None:
    def failed(error: Exception) -> None:
        traceback.print_exception(type(error), error, error.__traceback__)
        journal.log(failed=getattr(error, "strerror", None) or type(error).__name__)

    # Under no guard: if a write cannot be sent to the shadow it must fail, and not go ahead on the user's file.
    redirection = Redirection(Shadow(config.shadow)) if config.shadow else None
    if redirection:
        redirection.install()
    guard, journal = Guard(failed), Journal(config, redirection)
    if config.inside and not os.path.isdir(config.inside):
        # It would write a short run over the user's files, and find the working tree in place of another commit.
        journal.log(failed=_ESCAPED)
        print(f"error: {_ESCAPED}.", file=sys.stderr, flush=True)
        os._exit(1)
    journal.attach(guard)
    libraries.use_own_cache(guard, config)
    if config.isolated:
        mend_renames()
        # A guard of their own, so that a journal that fails does not switch them back on.
        libraries.silence_trackers(Guard(failed), config.scratch)
    sys.addaudithook(journal.audit_hook(guard))
