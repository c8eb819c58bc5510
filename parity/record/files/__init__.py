"""Watches the files that a script writes and reads, and in a rerun keeps what it would overwrite.

It is installed in every Python process of the command, with or without torch.
"""

from __future__ import annotations

import os
import sys
import traceback

from ..config import FilesConfig
from ..guard import Guard
from . import caches, checkout, trackers
from .journal import Journal


def install(config: FilesConfig) -> None:
    def failed(error: Exception) -> None:
        traceback.print_exception(type(error), error, error.__traceback__)
        try:
            journal.log(failed=getattr(error, "strerror", None) or type(error).__name__)
        finally:
            if config.originals:  # This start is ours, and its next write could not be undone.
                os._exit(1)

    guard, journal = Guard(failed), Journal(config)
    journal.attach(guard)
    caches.attach(guard, config)
    if config.originals:
        trackers.attach(guard, config.scratch)
    if config.checkout:
        checkout.attach(guard, journal, config.checkout)
    sys.addaudithook(journal.audit_hook(guard))
