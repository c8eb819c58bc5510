"""What the recorder does on a GPU, with stand-ins for one."""

from pathlib import Path
from types import SimpleNamespace

import forked
import pytest
import torch
from conftest import cli, outcome

from parity.record import context, devices
from parity.record.digest import sketches, tensors
from parity.record.observe import randomness
from parity.verify.rules import Rules


@pytest.fixture
def two_gpus(monkeypatch):
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    stand_ins = {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "default_generators": generators,
        "get_device_name": lambda device: f"card {device.index}",
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(devices.PLACEMENT, "device", None)
    return generators


def on(*names):
    return [SimpleNamespace(device=torch.device(name), is_meta=name == "meta") for name in names]


def test_the_random_stream_is_that_of_the_models_gpu(two_gpus):
    devices.PLACEMENT.note(on("meta", "cpu", "cuda:1"))
    assert context.describe()["setup"]["gpu"] == "card 1"
    before = randomness.Streams().states
    assert torch.equal(before["cuda"], two_gpus[1].get_state())
    with randomness.seeded(9, []):
        assert [generator.initial_seed() for generator in two_gpus] == [1, 9]
    assert two_gpus[1].initial_seed() == 2


def test_a_run_on_the_cpu_names_no_gpu_though_cuda_has_started(two_gpus):
    devices.PLACEMENT.note(on("cpu"))
    assert context.describe()["setup"]["gpu"] is None


def test_arm_processors_are_told_apart():
    info = "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"
    assert devices.cpu_name(info.format("0xd0c")) != devices.cpu_name(info.format("0xd40"))
    assert devices.cpu_name("model name\t: Big: 1\n\nmodel name\t: Little\n") == "Big: 1"


def test_one_element_with_a_stride_is_digested():
    row = torch.arange(3.0).view(1, 3)
    assert tensors.digests([row[:, 1]]) == tensors.digests([torch.ones(1)])


TRAIN = """
import os, torch
torch.manual_seed(0)
net = torch.nn.Linear(64, 300)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
{}
for step in range(3):
    {}
    net(torch.ones(2, 64)).sum().backward()
    optimizer.step()
"""


def train(name, before="", within="pass"):
    Path(name).write_text(TRAIN.format(before, within))
    return [str(Path(name).absolute())]


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("pass", "conv"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "matmul conv"),
        ("torch.set_float32_matmul_precision('high')", "matmul conv"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "matmul conv"),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", ""),
        ("torch.backends.cudnn.allow_tf32 = False", ""),
    ],
)
def test_tf32_is_read_under_both_of_its_apis(tmp_path, switch, expected):
    words = train("a.py", f"{switch}\nfrom parity.record import devices\nprint('TF32:', *devices.tf32(), '.')")
    forked.record(words, tmp_path)
    assert f"TF32: {expected} .".replace("  ", " ") in (tmp_path / "work/log").read_text()


def test_the_scripts_matmul_precision_does_not_reach_our_sketches():
    values, signs = torch.randn(4, 512, generator=torch.Generator().manual_seed(0)), torch.ones(512, 4)
    exact = sketches.product(values, signs)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.allclose(sketches.product(values, signs), exact, rtol=0, atol=1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_captured_step_is_survived_and_never_passes(tmp_path):
    capture = "torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda on=step == 1: on"
    words = train("a.py", within=capture)
    result = forked.diff(words, words, tmp_path / "out", Rules())
    assert (outcome(result), "CUDA graph" in result.reason) == (("inconclusive",), True)


def test_deterministic_reaches_the_script_and_is_kept_by_its_baseline():
    show = "print(torch.are_deterministic_algorithms_enabled(), os.environ['CUBLAS_WORKSPACE_CONFIG'])"
    words = ["--baseline", "base.jsonl", "--", "python", *train("a.py", show)]
    cli("check", "--update", "--deterministic", *words)
    cli("check", "--out", "again", *words)
    assert "True :4096:8" in next(Path("again").rglob("*.log")).read_text()


def test_nondeterminism_suggests_it(tmp_path):
    words = train("a.py", within="net.bias.data += int.from_bytes(os.urandom(2)) * 1e-6")
    finding = forked.diff(words, words, tmp_path / "out", Rules()).findings[0]
    assert (finding.cause, "--deterministic" in finding.fix) == ("nondeterminism", True)
