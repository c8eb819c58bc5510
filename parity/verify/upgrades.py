"""A target under two sets of packages, and the search for the release that changed it."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from packaging.version import Version

from parity.console import say
from parity.packages.environments import Environment, Uninstallable, build_environment
from parity.report.result import Bisection, Result, Skipped, Tested, Upgraded
from parity.verify.answer import Answer, suggest_replay, worst_of
from parity.verify.control import follow_up
from parity.verify.duel import Reference, judge, reference
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target

_KEYS = ("old", "new")


def upgrade(runner: Runner, target: Target, old: Environment, new: Environment) -> Result:
    olds, news = target.sides_in(old, "old"), target.sides_in(new, "new")
    results, recorded = {}, {}
    for name in olds:
        prefix = "" if target.command else f"{name}-"
        with reference(runner, f"{prefix}old", olds[name]) as first:
            answer = first.against(f"{prefix}new", news[name], same_script=True)
            results[f"{name}: old against new"] = answer.result(_KEYS)
            recorded[name] = {"old": first.first, "new": first.latest}
    for age in () if target.command else _KEYS:
        a, b = recorded["lightning"][age], recorded["accelerate"][age]
        assert a and b
        results[f"{age}: lightning against accelerate"] = judge(runner, a, b).result(("lightning", "accelerate"))
    result = worst_of(results)
    result.about.upgraded, result.about.workload = Upgraded(old.asked, new.asked), target.facts
    return suggest_replay(result)


@dataclass
class Search:
    """Bisects releases. Each is judged against the good one, on every side of the target."""

    runner: Runner
    target: Target
    package: str
    references: dict[str, Reference] = field(default_factory=dict)
    tested: dict[Version, Answer] = field(default_factory=dict)
    skipped: dict[Version, str] = field(default_factory=dict)
    _culprits: dict[Version, tuple[Recorded, Recorded | None]] = field(default_factory=dict)

    def _environment(self, version: Version) -> Environment:
        return build_environment([f"{self.package}=={version}"], self.target.interpreter)

    def _judge(self, version: Version, environment: Environment) -> Answer:
        for name, side in self.target.sides_in(environment, f"{self.package} {version}").items():
            first = self.references[name]
            answer = first.against(f"{name}-{version}", side, control=False)
            self._culprits[version] = first.first, first.latest
            if not answer.comparison.passed:
                break
        say(f"{self.package} {version}: {answer.comparison.verdict}")
        return answer

    def _confirm(self, version: Version) -> None:
        """A script that does not repeat itself would blame whichever release came first."""
        first, second = self._culprits[version]
        if second and not self.runner.rules.replay.replay:
            follow_up(self.tested[version].comparison, first, second, self.runner, same_script=True)

    def run(self, releases: list[Version]) -> Result:
        """`releases` ascend from the good one to the bad one."""
        good, bad = releases[0], releases[-1]
        ends = [self._environment(version) for version in (good, bad)]
        with ExitStack() as stack:
            for name, side in self.target.sides_in(ends[0], f"{self.package} {good}").items():
                self.references[name] = stack.enter_context(reference(self.runner, f"{name}-{good}", side))
            answer = self.tested[bad] = self._judge(bad, ends[1])
            self._confirm(bad)
            if answer.comparison.passed:
                answer.comparison.remarks.append(f"{good} and {bad} agree, so there is nothing to search for.")
                return self._conclude(answer, bad, None, [])
            if answer.comparison.verdict != "diverged":
                return self._conclude(answer, None, None, [])
            while between := [v for v in releases if good < v < bad and v not in self.skipped]:
                version = between[len(between) // 2]
                if outcome := self._try(version):
                    good, bad = (version, bad) if outcome.comparison.passed else (good, version)
        return self._conclude(self.tested[bad], good, bad, [v for v in releases if good < v <= bad])

    def _try(self, version: Version) -> Answer | None:
        try:
            answer = self._judge(version, self._environment(version))
        except Uninstallable as error:
            self.skipped[version] = str(error)
            say(f"{self.package} {version}: skipped, as it cannot be installed")
            return None
        if answer.comparison.verdict == "inconclusive":
            self.skipped[version] = answer.result().reason or ""
            return None
        self.tested[version] = answer
        return answer

    def _conclude(self, answer: Answer, good: Version | None, bad: Version | None, suspects: list[Version]) -> Result:
        answer.about.workload = self.target.facts
        answer.about.bisection = Bisection(
            self.package,
            last_good=str(good) if good else None,
            first_bad=str(bad) if bad else None,
            range=list(map(str, suspects)) if len(suspects) > 1 else None,
            runs=self.runner.runs,
            tested=[Tested(str(version), each.comparison.verdict) for version, each in sorted(self.tested.items())],
            skipped=[Skipped(str(version), reason) for version, reason in sorted(self.skipped.items())],
        )
        return suggest_replay(answer.result(("good", "bad")))
