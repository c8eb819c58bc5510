"""The search for the release or the commit that changed a run, or that first made it crash."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Protocol

from parity.compare import modes
from parity.compare.comparators import Comparator
from parity.compare.engine import compare
from parity.compare.evidence import Evidence, Who
from parity.compare.outcome import Outcome
from parity.console import say
from parity.launch.process import Command
from parity.launch.sides import Side
from parity.packages.environments import Uninstallable, build_environment
from parity.report.result import Bisection, Result, Skipped, Tested
from parity.verify.answer import Answer, suggest
from parity.verify.behind import reaching, runner_behind
from parity.verify.noise import Control, controls_of, over_the_noise, stands_out
from parity.verify.reference import Reference, reference
from parity.verify.reruns import follow_up, repeat, tell_noise
from parity.verify.revisions import Repository
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target


class History(Protocol):
    """What is searched. A point of it is a version or a commit."""

    package: str | None

    def name(self, point: str) -> str: ...

    def title(self, point: str) -> str | None: ...

    def sides(self, point: str, runner: Runner, stack: ExitStack) -> dict[str, Side]: ...


@dataclass
class Releases:
    target: Target
    package: str | None

    def name(self, point: str) -> str:
        return f"{self.package} {point}"

    def title(self, point: str) -> None:
        return None

    def sides(self, point: str, runner: Runner, stack: ExitStack) -> dict[str, Side]:
        environment = build_environment([f"{self.package}=={point}"], self.target.interpreter)
        return self.target.sides_in(environment, self.name(point))


@dataclass
class Commits:
    repository: Repository
    command: Command
    package: str | None = None

    def name(self, point: str) -> str:
        return point[:10]

    def title(self, point: str) -> str:
        return self.repository.title(point)

    def sides(self, point: str, runner: Runner, stack: ExitStack) -> dict[str, Side]:
        return {"command": stack.enter_context(self.repository.at(point, self.name(point), self.command, runner.out))}


def _crash(answer: Answer) -> str | None:
    """How the second run ended, if it alone failed."""
    first, second = (run.trace.manifest for run in answer.outcome.runs)
    return (second.error or "no error") if second.status == "failed" and first.status == "finished" else None


@dataclass
class Search:
    """Each point is judged against the good one, on every side of the target. No start leaves a mark."""

    runner: Runner
    history: History
    references: dict[str, Reference] = field(default_factory=dict)
    tested: dict[str, Answer] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    crash: str | None = None
    """The error whose beginning is sought, if the bad end crashes."""
    _controls: dict[str, list[Control]] = field(default_factory=dict)
    """Of each reference. They are started once, and serve every point."""
    _noisy: set[str] = field(default_factory=set)
    """The sides on which the reference or some point has not repeated itself."""

    def _unsteady(self, name: str, seen: Evidence, point: Control | None) -> tuple[Recorded, Evidence] | None:
        """The good end is asked for all of its run, since noise that comes late would blame an innocent point."""
        exact, good = Comparator(self.runner.rules.tolerance), self._controls[name][0]
        if (held := good.held(exact)).complete and held.findings:
            return good.first, held.findings[0]
        if point and seen.distance is not None:
            limit = None if seen.after_training or not seen.update else seen.update + 1
            second = repeat(self.runner, point.first, point.start(limit), seen)
            return (point.first, second.unsteady) if second.unsteady else None
        return None

    def _against(self, name: str, point: str, side: Side, end: bool) -> Answer:
        """Within the noise a point is good, and the bad `end` is inconclusive."""
        runner, first, run = self.runner, self.references[name], f"{name}-{point[:20]}"
        halt = not (self.crash or name in self._noisy)
        answer = first.against(run, side, control=False, halt=halt, throwaway=True)
        a, b, exact = first.first, first.latest, answer.outcome
        if exact.verdict != "diverged" or self.crash or runner.rules.replay.taped or not b:
            return answer
        own = None if end else controls_of(runner, b)[0]
        if runner.rules.starts.no_reruns or not (unsteady := self._unsteady(name, exact.findings[0], own)):
            return replace(answer, outcome=follow_up(exact, a, b, runner, same_script=True)) if end else answer
        self._noisy.add(name)
        if b.trace.manifest.status == "halted":
            b = runner.record(f"{run}-whole", side, purpose=" again, to its end", throwaway=True, planned=False)

        def judge(comparator: Comparator, limit: int | None) -> Outcome:
            return compare(a.trace, b.trace, modes.plain(comparator, limit), allowances=exact.allowances)

        outcome = over_the_noise(judge, self._controls[name])[0]
        if outcome.verdict == "diverged":  # Unless that is this point's own noise.
            limit = outcome.findings[0].update + 1 if outcome.findings[0].update else None
            outcome = over_the_noise(judge, [*self._controls[name], controls_of(runner, b)[0]], limit)[0]
            if outcome.verdict == "diverged":
                stands_out(outcome, unsteady[1], Who(unsteady[0].trace.manifest.label))
                return replace(answer, outcome=outcome)
        elif not end:
            return replace(answer, outcome=outcome)
        if end:
            tell_noise(exact, runner, *unsteady)
        else:
            exact.doubt(f"{side.label} differs from itself as much as from the good end.", instead=[])
        return answer

    def _judge(self, point: str, stack: ExitStack, end: bool = False) -> Answer:
        for name, side in self.history.sides(point, self.runner, stack).items():
            answer = self._against(name, point, side, end)
            if _crash(answer) or not (self.crash or answer.outcome.passed):
                break
        say(f"{self.history.name(point)}: {'crashed' if _crash(answer) else answer.outcome.verdict}")
        return answer

    def _is_bad(self, point: str) -> bool | None:
        """None for a point that cannot tell, as one that fails in another way."""
        try:
            with ExitStack() as stack:
                answer = self._judge(point, stack)
        except Uninstallable as error:
            self.skipped[point] = str(error)
            say(f"{self.history.name(point)}: skipped, as it cannot be installed")
            return None
        crashes = self.crash is not None and _crash(answer) == self.crash
        causes = [each.cause for each in answer.outcome.findings]
        if self.runner.rules.replay.taped and causes == ["nondeterminism"] and not self.crash:  # Within the noise.
            self.tested[point] = answer
            return False
        if answer.outcome.verdict == "inconclusive" and not crashes:
            self.skipped[point] = answer.result().reason or ""
            return None
        self.tested[point] = answer
        return crashes if self.crash else not answer.outcome.passed

    def run(self, points: list[str]) -> Result:
        """`points` go from the good one to the bad one."""
        good, bad = 0, len(points) - 1
        with ExitStack() as stack:
            for name, side in self.history.sides(points[good], self.runner, stack).items():
                first = reference(self.runner, f"{name}-{points[good][:20]}", side, throwaway=True)
                self.references[name] = stack.enter_context(first)
                self._controls[name] = controls_of(self.runner, self.references[name].first)
            answer = self.tested[points[bad]] = self._judge(points[bad], stack, end=True)
            if answer.outcome.passed:
                ends = " and ".join(
                    point if self.history.package else point[:10] for point in (points[good], points[bad])
                )
                answer.outcome.note(f"{ends} agree, so there is nothing to search for.")
                return self._conclude(answer, points, points[bad], [])
            self.crash = _crash(answer)
            if answer.outcome.verdict != "diverged" and not self.crash:
                return self._conclude(answer, points, None, [])
            while between := [place for place in range(good + 1, bad) if points[place] not in self.skipped]:
                place = between[len(between) // 2]
                is_bad = self._is_bad(points[place])
                if is_bad is not None:
                    good, bad = (good, place) if is_bad else (place, bad)
        return self._conclude(self.tested[points[bad]], points, points[good], points[good + 1 : bad + 1])

    def _conclude(self, answer: Answer, points: list[str], good: str | None, suspects: list[str]) -> Result:
        with answer.outcome.explaining():  # A change of last bits may come first, and a fault at a later point.
            if again := runner_behind(answer.outcome, self.runner):
                answer.behind = reaching(Search(again, self.history).run(points), answer.outcome.findings[0])
        answer.about.bisection = Bisection(
            self.history.package,
            last_good=good,
            first_bad=suspects[-1] if suspects else None,
            first_bad_title=self.history.title(suspects[-1]) if suspects else None,
            range=suspects if len(suspects) > 1 else None,
            runs=self.runner.runs,
            tested=[Tested(point, self.tested[point].outcome.verdict) for point in points if point in self.tested],
            skipped=[Skipped(point, self.skipped[point]) for point in points if point in self.skipped],
        )
        return suggest(answer.result(("good", "bad")))
