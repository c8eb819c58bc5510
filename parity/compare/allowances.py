"""Differences that the user intends."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from parity.errors import UsageError

_AFTER_TRAINING = ("evaluation", "saved-weights", "run-length", "weight-average")
"""Training does not depend on these, so nothing need be run again to look past them."""
_ON_A_TAPE = (
    *("initial-weights", "data-order", "data-content", "train-mode", "rng", "forward", "loss", "gradient"),
    *("clipping", "dropout", "learning-rate", "optimizer", "optimizer-state"),
)
_WITH_SUBJECTS = ("initial-weights", "learning-rate", "optimizer", "saved-weights")
_MODEL = re.compile(r"^[A-Z][\w#]*\.")
"""In a run with several models, a tensor's name begins with its model's class."""
_LAYOUT = "every number then differs. --equivalent asks whether it is still the same training"
_REFUSED = {
    "topology": _LAYOUT,
    "accumulation": _LAYOUT,
    "precision": _LAYOUT,
    "trainable": "the gradients, their clipping and the step would all go unchecked",
    "gradient-sync": "the ranks of one run would train other models",
    "nondeterminism": "a run that does not repeat itself proves nothing. --equivalent and --rtol allow for rounding",
    "leftover-files": "it is no difference between the runs. --shared lets starts share a file",
}


@dataclass(frozen=True)
class Allowance:
    cause: str
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Allowance":
        cause, _, subject = (part.strip() for part in text.partition(":"))
        if cause in _REFUSED:
            raise UsageError(f"--allow {cause} cannot be isolated: {_REFUSED[cause]}.")
        if cause not in (*_ON_A_TAPE, *_AFTER_TRAINING):
            choices = ", ".join(sorted((*_ON_A_TAPE, *_AFTER_TRAINING)))
            raise UsageError(f"--allow takes a cause, and {cause!r} is none. Choose from: {choices}.")
        if subject and cause not in _WITH_SUBJECTS:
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
        return self.cause in _ON_A_TAPE

    @property
    def spreads(self) -> bool:
        """Whether other stages may differ because of it."""
        return self.needs_a_tape or self.cause == "weight-average"

    def covers(self, cause: str, subject: str | None) -> bool:
        """A subject may be a module's name, a file's, or a pattern with *."""
        if cause != self.cause or not self.subject:
            return cause == self.cause
        forms = (self.subject, f"{self.subject}.*", f"{self.subject}: *", f"*/{self.subject}: *")
        names = (subject, _MODEL.sub("", subject)) if subject else ()
        return any(fnmatchcase(name, form) for name in names for form in forms)
