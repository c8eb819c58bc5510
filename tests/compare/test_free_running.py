"""The limit for widened runs that go freely, on measures that are made up."""

from array import array
from types import SimpleNamespace

import pytest

from parity.compare import free_running
from parity.compare.comparators import LIMIT
from parity.compare.free_running import FreeRunning
from parity.compare.planning.resharding import PlannedUpdate
from parity.compare.runs import ParamId
from parity.trace.measures import Measures, Sketched

WEIGHT = ParamId("", "weight")


def sketch(size, gap=0.0):
    return [Sketched(0, "", array("d", [size**2 * (1 + gap**2), size, size * gap]).tobytes())]


def judged(monkeypatch, tmp_path, gaps):
    """The gradients differ by these shares, and the weights not at all."""

    def measures(folder, model):
        for gap in gaps:
            applied = sketch(1.0, gap * (folder.name == "b"))
            facts = {"batch_norm": False, "coarse": False, "uncompiled": None, "applied": applied}
            yield [Measures(n=0, passes=[], starts=[], before=sketch(1.0), after=sketch(1.01), **facts)]

    monkeypatch.setattr(free_running, "read_whole", measures)
    model = SimpleNamespace(ids=[WEIGHT], split=False)
    planner = SimpleNamespace(
        counterparts=SimpleNamespace(sides=[model, model], tensors={0: 0}, halves=set()),
        updates={number: PlannedUpdate([[0], [0]], skipped=[False, False]) for number in range(1, len(gaps) + 1)},
    )
    return FreeRunning.measure(planner, (tmp_path / "a", tmp_path / "b"), reshards=True)


@pytest.mark.parametrize(
    ("gaps", "parted", "drifted"),
    [
        ([1e-14, 1e-12, 1e-10, 1e-9, 1e-8], None, False),
        ([1e-8], 1, False),
        ([1e-14, 1e-14, 1e-8, 1e-14], 3, False),
        ([1e-10, 1e-9, 1e-8, 1e-5], 4, False),
        ([10.0**power for power in range(-10, 0)], 7, True),
    ],
)
def test_a_fault_is_a_jump_over_the_gap_so_far(monkeypatch, tmp_path, gaps, parted, drifted):
    free = judged(monkeypatch, tmp_path, gaps)
    assert (free.parted, free.drifted, len(free.updates)) == (parted, drifted, parted or len(gaps))
    jumps = [number for number, each in free.updates.items() if each.moments["applied"].highest > LIMIT]
    assert jumps == ([parted] if parted and not drifted else [])
