"""Assertions on models in this process, in the manner of `torch.testing`. docs/models.md describes them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from parity.compare.evidence import Who, found
from parity.compare.outcome import Doubt, NotCovered, Note, Outcome
from parity.compare.values import gradients as of_gradients
from parity.compare.values.backward import explain_backward
from parity.console import printable, some
from parity.errors import UsageError
from parity.record.config import ValuesConfig
from parity.record.digest.fields import argument_leaves
from parity.record.values.in_process import observe
from parity.report.conclusion import worded_finding
from parity.report.terminal import finding_lines
from parity.trace.values import Observed
from parity.verify.implementations import BLUNT, EXACT, TIMES, TOLERANCES, Implementations

__all__ = ["assert_equivalent"]
_SIDES = Who("reference"), Who("port")


class _Check:
    def __init__(self, models: tuple[Any, Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.models, self.inputs, self.keywords = models, inputs, keywords
        self.outcome = Outcome(cast(Any, ()))  # There are no traces.
        self.implementations = Implementations(self.outcome, _SIDES, self.start)

    def start(self, side: int, config: ValuesConfig, backward_from: list[str] | None = None) -> Observed:
        observed = Observed()
        try:
            call, values = observe(self.models[side], self.inputs, self.keywords, config, backward_from)
        except Exception as error:
            if not config.widen:  # The model's own failure, with the traceback that its author needs.
                raise
            return Observed(failure=f"fails with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")
        observed.add_rank(0, [call], values)
        return observed

    def outputs(self) -> None:
        self.judged = self.implementations.judge([self.start(side, ValuesConfig()) for side in (0, 1)])

    def _backward(self, side: int, widened: bool) -> Observed:
        config = replace(self.implementations.configs[side], widen="in place" if widened else None)
        names = [pair[side] for pair in self.judged.outputs]
        return self.start(side, replace(config, calls=[0], example=None), names)

    def gradients(self) -> None:
        """Widened, and then each side as it is against the other one widened."""
        outcome, real = self.outcome, [self._backward(side, False) for side in (0, 1)]
        wide = [self._backward(side, True) for side in (0, 1)]
        usable = [
            not each.failure and not first.failure for each, first in zip(wide, self.implementations.wide, strict=True)
        ]
        if not any(usable):
            return outcome.doubt(f"The gradients cannot be judged: in float64, the reference {wide[0].failure}.")
        best = [w if ok else r for w, r, ok in zip(wide, real, usable, strict=True)]
        if not all(each.values for each in (*real, *best)):
            return outcome.doubt(
                "The gradients cannot be judged: Parity failed to follow the values. Please report it."
            )
        groups, left = of_gradients.groups(*best)
        if not groups:
            return outcome.doubt(f"No gradient can be paired: {some(left) if left else 'nothing requires one'}.")
        real_sums, sums = ([of_gradients.sketches(e, n, groups) for n, e in enumerate(both)] for both in (real, best))
        if not any(norm for side in sums for norm, *_ in side):
            return outcome.doubt("The gradients cannot be judged: none comes back from the outputs.")
        reach = [max(of_gradients.gaps(*both)) for both in zip(real_sums, sums, strict=True)]
        epsilons = [max(each.calls[0].epsilon, *(e.epsilon for e in each.values), EXACT) for each in real]
        floors = [TIMES * max(reach[1 - n] * max(1, epsilons[n] / epsilons[1 - n]), epsilons[n]) for n in (0, 1)]
        limit = TIMES * (self.judged.limit or EXACT) if all(usable) else floors[usable.index(False)]
        gaps = of_gradients.gaps(*sums)
        if left:
            outcome.leave(f"the gradients of {some(left)}, whose values the port does not hold as they are")
        if not all(usable):
            self.judged.comparator = "noise-floor"
            outcome.note(f"A backward pass does not run in float64, so only a gap of {limit:.1g} in a gradient shows.")
        if limit > 2 * BLUNT:
            outcome.doubt(f"Rounding alone could move a gradient by {limit:.2g} of its size.", Doubt.NO_PASS)
        wrong = [group for group, gap in zip(groups, gaps, strict=True) if gap > limit]
        if wrong:
            subject = next((group for group in wrong if group.is_input), wrong[0]).names[0]
            outcome.add(found("gradient", "implementations", subject=subject, distance=max(gaps), sides=_SIDES))
            names, tolerance = {name for each in wrong for name in each.names}, TOLERANCES[limit > TIMES * EXACT]
            where = lambda seen: seen.explained(explain_backward(best[0], best[1], tolerance, _SIDES, names))  # noqa: E731
            return outcome.explain("gradient", where)
        for side in (0, 1):
            if all(usable) and reach[side] > 4 * max(floors[side], 1e-4):
                rows = [["gradients' gap to its own run in float64", *reach]]
                outcome.add(found("precision", "implementations", side=_SIDES[side], sides=_SIDES, rows=rows))
        return None

    def message(self) -> str:
        outcome = self.outcome
        if outcome.reason:
            return printable(f"Parity cannot tell whether the port is equivalent.\n\n{outcome.reason}")
        finding = worded_finding(outcome.findings[0])
        lines = finding_lines(finding, [who.label for who in _SIDES])
        return "\n".join([f"The port is not equivalent: {finding.cause}", "", *lines]).rstrip()


def assert_equivalent(
    reference: Callable[..., Any],
    port: Callable[..., Any],
    /,
    *inputs: Any,
    gradients: bool | None = None,
    **keywords: Any,
) -> list[str]:
    """Asserts that two modules or functions give the same outputs for these inputs, but for rounding.

    With `gradients`, those of the inputs and the weights must agree too. By default they must if an input requires one.
    Raises `AssertionError` with the line in each at which they part, or with why Parity cannot tell.
    Returns sentences on how sensitive the pass is, and on what it does not cover.
    """
    __tracebackhide__ = True
    for name, model in (("reference", reference), ("port", port)):
        if not callable(model):
            raise UsageError(f"the {name} must be a module or a function, not {type(model).__name__}.")
    if gradients is None:
        gradients = any(tensor.requires_grad for _, tensor in argument_leaves(inputs, keywords))
    check = _Check((reference, port), inputs, keywords)
    check.outputs()
    if gradients and check.outcome.passed:
        check.gradients()
    if not check.outcome.passed:
        raise AssertionError(check.message())
    said = [each.text for each in check.outcome.events(Note)]
    said += [f"Not covered: {each.what}." for each in check.outcome.events(NotCovered)]
    if check.judged.comparator != "widened":
        warnings.warn(" ".join(said), stacklevel=2)
    return said
