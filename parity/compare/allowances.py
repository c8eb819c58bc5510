"""Differences that the user intends."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from parity.compare.causes import CAUSES
from parity.errors import UsageError

_MODEL = re.compile(r"^[A-Z][\w#]*\.")
"""In a run with several models, a tensor's name begins with its model's class."""


@dataclass(frozen=True)
class Allowance:
    cause: str
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Allowance":
        cause, _, subject = (part.strip() for part in text.partition(":"))
        spec = CAUSES.get(cause)
        if spec and spec.not_allowed:
            raise UsageError(f"--allow {cause} cannot be isolated: {spec.not_allowed}.")
        if not (spec and spec.allow):
            choices = ", ".join(sorted(name for name, each in CAUSES.items() if each.allow))
            raise UsageError(f"--allow takes a cause, and {cause!r} is none. Choose from: {choices}.")
        if subject and not spec.allow_subjects:
            raise UsageError(
                f"--allow {text} cannot be isolated: one {cause} difference would hide another. Allow all of {cause}."
            )
        if cause == "learning-rate" and subject not in ("", "lr"):
            raise UsageError(f"--allow {text} cannot be isolated: all the rates are given together. Allow {cause}.")
        return cls(cause, subject or None)

    def __str__(self) -> str:
        return f"{self.cause}:{self.subject}" if self.subject else self.cause

    @property
    def needs_a_tape(self) -> bool:
        return CAUSES[self.cause].allow == "on a tape"

    @property
    def spreads(self) -> bool:
        """Whether other stages may differ because of it."""
        return CAUSES[self.cause].allow != "by itself"

    def covers(self, cause: str, subject: str | None) -> bool:
        """A subject may be a module's name, a file's, or a pattern with *."""
        if cause != self.cause or not self.subject:
            return cause == self.cause
        forms = (self.subject, f"{self.subject}.*", f"{self.subject}: *", f"*/{self.subject}: *")
        names = (subject, _MODEL.sub("", subject)) if subject else ()
        return any(fnmatchcase(name, form) for name in names for form in forms)
