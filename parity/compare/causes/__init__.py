"""One spec for each cause, in the TOML files here, and the words and the fix that it gives for some evidence."""

import math
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal

import jinja2
import msgspec

from parity.compare.evidence import Evidence, Who
from parity.compare.sketches import LAST_BITS, apart
from parity.console import plural, some


class Fix(msgspec.Struct, forbid_unknown_fields=True):
    """What to change, and the evidence that this needs. Of a cause's fixes, the first that holds is given."""

    patterns: list[str] = []
    """Those that it is for. Empty for all."""
    when: str = "true"
    """A Jinja expression over the evidence's fields and facts."""
    resumed: bool = False
    """Whether it is for a run that did not restore something."""
    like: str | None = None
    """CAUSE or CAUSE.FIX, whose words it takes."""
    torch: str = ""
    """For any script, unless the framework that calls its backward has words of its own."""
    lightning: str = ""
    fabric: str = ""
    accelerate: str = ""
    trainer: str = ""
    unless_own: dict[str, str] = {}
    """By framework: an event that, if the script makes it itself, leaves the framework's setting of no use."""


class CauseSpec(msgspec.Struct, forbid_unknown_fields=True):
    patterns: dict[str, str] = {}
    """A Jinja template for each, over the evidence's fields and facts. The sides are `a` and `b`."""
    fixes: dict[str, Fix] = {}
    stage: str | None = None
    """The stage that it belongs to. A check at another may name it too, when that explains what it sees."""
    warning: bool = False
    """Whether one run shows it by itself."""
    allow: Literal["on a tape", "with what it reaches", "by itself"] | None = None
    """How --allow takes it out: by giving the second run the first one's, or by leaving out what follows, if any."""
    allow_subjects: bool = False
    """Whether --allow can take out one subject, and check the others."""
    not_allowed: str | None = None
    """Why --allow cannot take it out."""
    seed_dependent: bool = False
    """Whether an unseeded script would show it against itself."""
    by_layout: list[str] = []
    """The patterns that the same training may show on other ranks, shapes, kernels or precision."""
    restorable: bool = True
    """Whether, in a resumed run, the fix is to save and restore something."""
    events: list[str] = []
    """The events of a training loop whose order may explain it."""


def _load(*names: str) -> dict[str, CauseSpec]:
    texts = (Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8") for name in names)
    return msgspec.convert(tomllib.loads("\n".join(texts)), dict[str, CauseSpec])


CAUSES = _load("start", "data", "model", "step", "results", "warnings")
EXPLANATIONS = _load("explanations")
_SPECS = CAUSES | EXPLANATIONS


def by_layout(seen: Evidence) -> bool:
    """Whether other ranks, shapes, kernels or precision could be all that it shows."""
    last_bits = seen.distance is not None and seen.distance < LAST_BITS and seen.cause != "nondeterminism"
    other_calls = not seen.update and seen.cause == "evaluation"  # As with another batch size, or a cache.
    return last_bits or other_calls or seen.pattern in CAUSES[seen.cause].by_layout


def by_seed(seen: Evidence) -> bool:
    """Whether other seeds could be."""
    seen = seen.facts["first"] if seen.cause == "nondeterminism" else seen
    return CAUSES[seen.cause].seed_dependent and seen.pattern in ("values", "order", "inputs", "state")


def _pattern(name: str) -> str:
    cause, pattern = name.split("/")
    return (_SPECS["any"].patterns | _SPECS[cause].patterns)[pattern]


def _values(evidence: Evidence, sides: tuple[Who, ...] = ()) -> dict[str, Any]:
    a, b = sides or evidence.sides
    return {**vars(evidence), **evidence.facts, "a": a, "b": b}


def sentence(evidence: Evidence, *sides: Who) -> str:
    return _JINJA.get_template(f"{evidence.cause}/{evidence.pattern}").render(_values(evidence, sides))


def text(evidence: Evidence) -> str:
    """Its sentence, and those of its explanations."""
    parts = [evidence, *(evidence.explanations[kind] for kind in EXPLANATIONS if kind in evidence.explanations)]
    return " ".join(filter(None, (sentence(each, *evidence.sides) for each in parts)))


@cache
def _condition(source: str) -> Callable[..., object]:
    return _JINJA.compile_expression(source, undefined_to_none=False)


def _first_that_holds(cause: str, values: dict[str, Any], resumed: bool = False) -> Fix | None:
    for each in _SPECS[cause].fixes.values():
        fits = each.resumed == resumed and values["pattern"] in (each.patterns or [values["pattern"]])
        if fits and _condition(each.when)(values):
            return each
    return None


def _choose(evidence: Evidence) -> Fix | None:
    """A fix for its cause, or else for something that explains it."""
    for each in (evidence, *evidence.explanations.values()):
        values = _values(each, evidence.sides) | {"cause": evidence.cause}
        if evidence.resumed and not evidence.after_training and (own := _first_that_holds(each.cause, values, True)):
            return own
        if not (evidence.resumed and CAUSES[evidence.cause].restorable) and (
            own := _first_that_holds(each.cause, values)
        ):
            return own
    return None


def fix(evidence: Evidence) -> str:
    """In the terms of the framework that the script at fault uses. Empty if no fix's condition holds."""
    chosen = _choose(evidence)
    while chosen and chosen.like:
        cause, _, name = chosen.like.partition(".")
        chosen = _SPECS[cause].fixes[name] if name else _first_that_holds(cause, _values(evidence))
    if chosen is None:
        return ""
    framework = evidence.side.framework if evidence.side else "torch"
    words = "" if chosen.unless_own.get(framework) in evidence.own else getattr(chosen, framework, "")
    return _JINJA.from_string(words or chosen.torch).render(_values(evidence))


# These make plain text, which each report escapes in its own way. Users' text is only ever a value here.
_JINJA = jinja2.Environment(loader=jinja2.FunctionLoader(_pattern), undefined=jinja2.StrictUndefined)
_JINJA.tests["finite"] = math.isfinite
_JINJA.filters |= {
    "apart": apart,
    "at": lambda line: f" at {line}" if line else "",
    "fix": fix,
    "format": format,
    "in_micro_batch": lambda number: f" in micro-batch {number}" if number else "",
    "plural": plural,
    "repr": repr,
    "sentence": sentence,
    "some": some,
    "text": text,
}
