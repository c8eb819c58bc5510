"""A target under two sets of packages, and the search for the release that changed it."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from packaging.version import Version

from parity.compare.result import Result
from parity.console import say
from parity.packages.environments import Environment, Uninstallable, build_environment
from parity.verify.control import follow_up
from parity.verify.duel import Reference, judge, reference, suggest_replay, worst_of
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target

_KEYS = ("old", "new")


def upgrade(runner: Runner, target: Target, old: Environment, new: Environment) -> Result:
    olds, news = target.sides_in(old, "old"), target.sides_in(new, "new")
    results, recorded = {}, {}
    for name in olds:
        prefix = "" if target.command else f"{name}-"
        with reference(runner, f"{prefix}old", olds[name]) as first:
            results[f"{name}: old against new"] = first.against(f"{prefix}new", news[name], _KEYS, same_script=True)
            recorded[name] = {"old": first.first, "new": first.latest}
    for age in () if target.command else _KEYS:
        a, b = recorded["lightning"][age], recorded["accelerate"][age]
        assert a and b
        results[f"{age}: lightning against accelerate"] = judge(runner, a, b, ("lightning", "accelerate"))
    result = worst_of(results)
    result.extra |= {"old": old.asked, "new": new.asked}
    suggest_replay(result)
    return result


@dataclass
class Search:
    """Bisects releases. Each is judged against the good one, on every side of the target."""

    runner: Runner
    target: Target
    package: str
    references: dict[str, Reference] = field(default_factory=dict)
    tested: dict[Version, Result] = field(default_factory=dict)
    skipped: dict[Version, str] = field(default_factory=dict)
    _culprits: dict[Version, tuple[Recorded, Recorded | None]] = field(default_factory=dict)

    def _environment(self, version: Version) -> Environment:
        return build_environment([f"{self.package}=={version}"], self.target.interpreter)

    def _judge(self, version: Version, environment: Environment) -> Result:
        for name, side in self.target.sides_in(environment, f"{self.package} {version}").items():
            first = self.references[name]
            result = first.against(f"{name}-{version}", side, ("good", "bad"), control=False)
            self._culprits[version] = first.first, first.latest
            if not result.passed:
                break
        say(f"{self.package} {version}: {result.verdict}")
        return result

    def _confirm(self, version: Version, result: Result) -> None:
        """A script that does not repeat itself would blame whichever release came first."""
        first, second = self._culprits[version]
        if second and not self.runner.rules.replay.replay:
            follow_up(result, first, second, self.runner, same_script=True)

    def run(self, releases: list[Version]) -> Result:
        """`releases` ascend from the good one to the bad one."""
        good, bad = releases[0], releases[-1]
        ends = [self._environment(version) for version in (good, bad)]
        with ExitStack() as stack:
            for name, side in self.target.sides_in(ends[0], f"{self.package} {good}").items():
                self.references[name] = stack.enter_context(reference(self.runner, f"{name}-{good}", side))
            result = self.tested[bad] = self._judge(bad, ends[1])
            self._confirm(bad, result)
            if result.verdict != "diverged":
                result.notes += [f"{good} and {bad} agree, so there is nothing to search for."] * result.passed
                return self._conclude(result, bad if result.passed else None, None, [])
            while between := [v for v in releases if good < v < bad and v not in self.skipped]:
                version = between[len(between) // 2]
                if (outcome := self._try(version)) is not None:
                    good, bad = (version, bad) if outcome.passed else (good, version)
        return self._conclude(self.tested[bad], good, bad, [v for v in releases if good < v <= bad])

    def _try(self, version: Version) -> Result | None:
        try:
            result = self._judge(version, self._environment(version))
        except Uninstallable as error:
            self.skipped[version] = str(error)
            say(f"{self.package} {version}: skipped, as it cannot be installed")
            return None
        if result.verdict == "inconclusive":
            self.skipped[version] = result.reason or ""
            return None
        self.tested[version] = result
        return result

    def _conclude(self, result: Result, good: Version | None, bad: Version | None, suspects: list[Version]) -> Result:
        result.extra |= {
            "package": self.package,
            "last_good": good and str(good),
            "first_bad": bad and str(bad),
            "range": list(map(str, suspects)) if len(suspects) > 1 else None,
            "runs": self.runner.runs,
            "tested": [{"version": str(v), "verdict": r.verdict} for v, r in sorted(self.tested.items())],
            "skipped": [{"version": str(v), "reason": reason} for v, reason in sorted(self.skipped.items())],
        }
        suggest_replay(result)
        return result
