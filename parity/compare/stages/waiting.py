"""Differences that have not acted yet, and may in a longer run. They fail nothing, and a pass names them."""

from parity.compare.pairs import Pair
from parity.compare.stages.gradients import treatment
from parity.compare.stages.optimizer import algorithm
from parity.compare.stages.schedule import other_settings


def _clipping(pair: Pair) -> None:
    both = mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    if treatment(mine) != treatment(theirs) and any(each.clip for each in both):
        how = f"{treatment(mine)} against {treatment(theirs)}"
        pair.context.note("clipping", f"Clipping differs ({how}), which changed no gradient.")


def _optimizers(pair: Pair) -> None:
    a, b = pair.a.optimizer, pair.b.optimizer
    if a.kind == b.kind or not (a.settings and b.settings):
        return
    mine, theirs = (algorithm(each.kind, each.settings[0]) for each in (a, b))
    alone = sorted(name for name in mine.keys() ^ theirs.keys() if (mine | theirs)[name])
    more = f" Only one of them has {', '.join(alone)}." if alone else ""
    pair.context.note("class", f"The optimizers differ ({a.kind} against {b.kind}), but made the same steps.{more}")


def _schedules(pair: Pair) -> None:
    kinds = [side.optimizer.schedule.kind if side.optimizer.schedule else "none" for side in pair.sides]
    rows = [["class", *kinds]] if kinds[0] != kinds[1] else other_settings(pair)
    if rows and not pair.context.resume_point:
        how = ", ".join(f"{name} {mine} against {theirs}" for name, mine, theirs in rows)
        pair.context.note("schedules", f"The schedules differ ({how}), but gave the same rates so far.")


def _scalers(pair: Pair) -> None:
    mine, theirs = pair.a.scaler, pair.b.scaler
    if how := [
        f"{name} {value} against {theirs[name]}" for name, value in mine.items() if theirs.get(name, value) != value
    ]:
        pair.context.note("scalers", f"The gradient scalers differ ({', '.join(how)}), which changed no step so far.")


def in_waiting(pair: Pair) -> None:
    """An allowed difference has acted, and is listed as that."""
    allowed = {each.cause for each in pair.context.outcome.allowances}
    looks = {"clipping": _clipping, "optimizer": _optimizers, "learning-rate": _schedules, "precision": _scalers}
    for cause, look in looks.items():
        if cause not in allowed and not (pair.context.format_1 and cause != "clipping"):
            look(pair)
