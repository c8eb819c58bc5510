"""Parses a command line that names a workload, whose own options are known only once it has been found."""

from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from typing import Annotated, Any, TypeVar, get_type_hints

import tyro

from parity.cli import Flat, parse
from parity.workloads.options import flag
from parity.workloads.registry import CHOICES, is_reference, load, refuse_taken

T = TypeVar("T")
Named = Annotated[
    T,
    tyro.conf.Positional,
    tyro.conf.arg(metavar="WORKLOAD", help=f"{CHOICES}. With one, --help lists its own options too."),
]


def find_workload(words: list[str]) -> str | None:
    """A word that follows a flag may be its value, so any other comes first."""
    found = [(before, word) for before, word in zip(["", *words], words, strict=False) if is_reference(word)]
    found.sort(key=lambda pair: pair[0].startswith("--") and "=" not in pair[0])
    return found[0][1] if found else None


def _names(kind: Any) -> set[str]:
    return {
        name for key, hint in get_type_hints(kind).items() for name in (_names(hint) if is_dataclass(hint) else [key])
    }


def parse_with_workload(kind: type[T], words: list[str], program: str, reference: str | None = None) -> T:
    """`kind` has a `workload`, and a `recipe` into which that workload's own options go."""
    if (reference := reference or find_workload(words)) is None:
        # An unknown workload's options would be refused first, which is not the cause.
        if words and not words[0].startswith("-"):
            load(words[0])
        args: Any = parse(kind, words, program)
        return parse_with_workload(kind, words, program, args.workload) if args.workload else args
    workload = load(reference)
    refuse_taken(reference, _names(kind) | {"help"})
    inert = type(workload.__name__, (workload,), {"__post_init__": lambda self: None, "__doc__": "The workload's own."})
    more = [("own", Flat[inert], field(kw_only=True))] if fields(workload) else []  # type: ignore[misc, valid-type]
    whole = make_dataclass(kind.__name__, more, bases=(kind,), frozen=True, namespace={"__doc__": kind.__doc__})
    args = parse(whole, words, program)
    if args.workload and args.workload != reference:
        return parse_with_workload(kind, words, program, args.workload)
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    named = (each.name for each in fields(workload) if given & {flag(each.name), flag(f"no_{each.name}")})
    recipe = replace(args.recipe, own={name: getattr(args.own, name) for name in named})
    return kind(
        **{each.name: getattr(args, each.name) for each in fields(args) if each.name != "own"} | {"recipe": recipe}
    )
