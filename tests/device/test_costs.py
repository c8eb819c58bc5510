"""What recording costs on a device, as the device counts it: a script's figures with the recorder, less its own."""

import json

import forked
import pytest
from conftest import SCRIPTS, emulated_only, script, slow

from parity.record.config import RecordConfig, TapeConfig
from parity.trace.reader import Trace
from parity.verify.rules import ReplayOptions, Rules

MB = 1 << 20


def cost(folder, words, **config):
    """For each update, what the recorder has added."""
    words = script("device/train.py", *words.split())
    assert forked.finish(forked.start([*words, f"log={folder}/alone"], folder / "unrecorded"))
    trace = forked.record([*words, f"log={folder}/recorded"], folder / "run", layers_at=1, **config)
    assert not list(trace.ranks[0].raw())[-1]["blind"]
    alone, recorded = (json.loads((folder / name).read_text()) for name in ("alone", "recorded"))
    if "waits" not in alone[0]:
        pytest.skip("this device does not tell of its waits")
    return [{name: mine[name] - own[name] for name in own} for own, mine in zip(alone, recorded, strict=True)]


@pytest.mark.parametrize(
    "words",
    [
        "",
        "ahead window=4 clip keep-gradients evaluate",
        "resident teacher scaler fused autocast tags=2000",
        slow("no-loader scaler clip bf16"),
    ],
)
def test_the_host_waits_once_in_an_update(tmp_path, words):
    """The first also reads the starting weights, and sends the sketches' own constants."""
    assert [each["waits"] for each in cost(tmp_path, words)[2:]] == [1] * 6


@pytest.mark.parametrize(
    "words",
    [
        "bf16 length=256 tags=4500",
        slow("bf16 length=64 tags=50000 evaluate"),
        slow("length=16 tags=50000 teacher"),
        slow("length=1 tags=1500000 scaler fused"),
    ],
)
def test_its_memory_does_not_grow_with_the_logits_or_the_weights(tmp_path, words):
    """In the first row, the logits take 35 MB, and twice that in float32."""
    added = cost(tmp_path, f"{words} cheap-loss epochs=1 steps=2")
    assert max(each["peak"] for each in added) < 64 * MB


@emulated_only
def test_little_comes_to_the_host(tmp_path):
    weights = 25 * 40_000 * 4
    assert cost(tmp_path, "tags=40000 length=1 clip cheap-loss epochs=1")[-1]["bytes"] < 0.02 * weights


@emulated_only
@pytest.mark.parametrize("words", ["ahead window=2 teacher evaluate", "resident length=700 scaler fused clip"])
def test_putting_the_bookkeeping_off_changes_no_record(tmp_path, words):
    """A run that writes a tape keeps its books at once."""
    (tmp_path / "tape").mkdir()
    words = script("device/train.py", *words.split())
    late = forked.record(words, tmp_path / "late", layers_at=1, rerun=True)
    config = RecordConfig(layers_at=1, for_replay=True, tape=TapeConfig(str(tmp_path / "tape"), 1 << 30))
    prompt = forked.record(words, tmp_path / "prompt", config=config)

    def books(trace: Trace):
        records = list(trace.ranks[0].raw())
        micros = [micro for record in records for micro in record.get("micro", ())]
        facts = [[micro[key] for key in ("loss", "kept", "inputs", "outputs", "calls", "detail")] for micro in micros]
        batches = [[batch["fields"] for batch in micro["batches"]] for micro in micros]
        return facts, batches, [record["tied"] for record in records if "tied" in record]

    assert books(late) == books(prompt)
    assert all(len(batches) == 1 for batches in books(late)[1])


@emulated_only
def test_replay_leaves_the_generator_alone_where_it_is_right(tmp_path):
    """On CUDA, a write to it would give an RNN other dropout masks."""
    words = script("device/train.py", "log=counts")
    assert forked.diff(words, words, tmp_path / "out", Rules(replay=ReplayOptions(replay=True))).verdict == "identical"
    logs = [json.loads(path.read_text()) for path in tmp_path.rglob("counts")]
    assert [sum(each["states_set"] for each in log) for log in logs] == [0, 0, 0]


LAYERS = """
import sys
sys.path.insert(0, {folder!r})
import emulated, torch
torch.manual_seed(int(sys.argv[1]))
model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range({count}))).to("sim")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(2, 32, device="sim")).sum().backward()
optimizer.step()
print("bytes", emulated.METER.bytes_to_host)
"""


@emulated_only
def test_replay_copies_each_tensor_a_fixed_number_of_times(tmp_path):
    copied = []
    for count in (6, 24):
        (path := tmp_path / f"layers{count}.py").write_text(LAYERS.format(folder=str(SCRIPTS / "device"), count=count))
        out = tmp_path / str(count)
        assert forked.diff([path, 0], [path, 1], out, Rules(replay=ReplayOptions(replay=True))).verdict == "identical"
        copied.append(int((out / "b/work/log").read_text().split("bytes")[1]))
    assert copied[1] < 4.5 * copied[0]
