"""A target under two sets of packages."""

from parity.packages.environments import Environment
from parity.report.result import Result, Upgraded
from parity.verify.answer import suggest, worst_of
from parity.verify.behind import look_behind
from parity.verify.reference import judge, reference
from parity.verify.runner import Runner
from parity.verify.targets import Target

_KEYS = ("old", "new")


def upgrade(runner: Runner, target: Target, old: Environment, new: Environment) -> Result:
    olds, news = target.sides_in(old, "old"), target.sides_in(new, "new")
    results, recorded = {}, {}
    runner.plan(len(olds) * runner.rules.starts_to_pass)
    for name in olds:
        prefix = "" if target.command else f"{name}-"
        with reference(runner, f"{prefix}old", olds[name], throwaway=True) as first:
            answer = first.against(f"{prefix}new", news[name], same_script=True)
            answer.behind = look_behind(answer.outcome, olds[name], news[name], runner, _KEYS, prefix)
            results[f"{name}: old against new"] = answer.result(_KEYS)
            recorded[name] = {"old": first.first, "new": first.latest}
    for age in () if target.command else _KEYS:
        a, b = recorded["lightning"][age], recorded["accelerate"][age]
        assert a and b
        results[f"{age}: lightning against accelerate"] = judge(runner, a, b).result(("lightning", "accelerate"))
    result = worst_of(results)
    result.about.upgraded, result.about.workload = Upgraded(old.asked, new.asked), target.facts
    return suggest(result)
