"""A run that has diverged is ended early, unless that would leave the user a part of a run."""

from pathlib import Path

import pytest
from conftest import outcome

import parity
from parity.launch import recording
from parity.trace.format import encode

SAVES = """
import signal, sys, time, torch
rate, saves = float(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
torch.manual_seed(0)
net = torch.nn.Linear(2, 1)
try:
    for step in range(1, 4 if rate == 0.1 else 41):
        net(torch.ones(1, 2)).sum().backward()
        net.bias.data -= rate * net.bias.grad
        net.zero_grad()
        if saves == "as-it-goes":
            open("model.txt", "w").write(str(step))
        time.sleep(0.1 if step > 3 else 0)
finally:
    if saves == "at-the-end":
        open("model.txt", "w").write(str(step))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("saves", "left"), [("as-it-goes", "40"), ("at-the-end", "trained")])
def test_a_diverged_run_leaves_no_half_trained_model(monkeypatch, saves, left):
    monkeypatch.setattr(recording, "_SECONDS_OF_GRACE", 0)
    Path("train.py").write_text(SAVES)
    Path("model.txt").write_text("trained")
    result = parity.diff("python train.py 0.1 never", f"python train.py 0.2 {saves}", reruns=False)
    assert (outcome(result)[::2], Path("model.txt").read_text()) == (("diverged", 1), left)


@pytest.mark.parametrize(("scheme", "ends"), [({}, True), ({"digests": "folded"}, False)])
def test_digests_of_two_schemes_end_no_run(monkeypatch, scheme, ends):
    monkeypatch.setattr(recording, "_SECONDS_OF_GRACE", -1)
    for name, start in (("a", {}), ("b", scheme)):
        lines = [{"kind": "start", **start}, {"kind": "update", "weights": {"digest": name * 16}}]
        Path(name).mkdir()
        Path(name, "rank-0.jsonl").write_bytes(b"".join(map(encode, lines)))
    assert recording.Divergence(Path("a"), Path("b")).settled(updates_everywhere=2) == ends
