"""What the recorder does on a GPU, with stand-ins for one."""

from pathlib import Path
from types import SimpleNamespace

import forked
import pytest
import torch
from conftest import SCRIPTS, cli, outcome

from parity.record import context, devices
from parity.record.config import RecordConfig, TimingConfig
from parity.record.digest import sketches, tensors
from parity.record.observe import randomness
from parity.record.stopwatch import Stopwatch
from parity.verify.rules import Rules


@pytest.fixture
def two_gpus(monkeypatch):
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    stand_ins = {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "device_count": lambda: 2,
        "default_generators": generators,
        "get_device_name": lambda device: f"card {device.index}",
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda.random, "is_initialized", lambda: True)
    monkeypatch.setattr(devices.PLACEMENT, "device", None)
    return generators


def on(*names):
    return [SimpleNamespace(device=torch.device(name), is_meta=name == "meta", is_cpu=name == "cpu") for name in names]


def test_each_gpus_random_stream_is_kept_and_the_models_has_the_plain_name(two_gpus):
    devices.PLACEMENT.note(on("meta", "cpu", "cuda:1"))
    assert context.describe()["setup"]["gpu"] == "card 1"
    before = randomness.Streams()
    assert torch.equal(before.states["cuda"], two_gpus[1].get_state())
    two_gpus[0].manual_seed(7)
    assert before.moved_until(randomness.Streams()) == ["cuda:0"]
    randomness.restore_streams(before.states)
    assert [generator.initial_seed() for generator in two_gpus] == [1, 2]


def test_the_stopwatch_waits_for_every_gpu_that_trains(two_gpus, monkeypatch, tmp_path):
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    watch = Stopwatch(RecordConfig(timing=TimingConfig(str(tmp_path)), pulse=str(tmp_path)))
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.param_groups[0]["params"] = on("cuda:0", "cpu", "cuda:1")
    watch.after_step(None, optimizer)
    assert sorted(device.index for device in waited) == [0, 1]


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
        ("torch.backends.cuda.matmul.allow_tf32 = True", "matmul and conv"),
        ("torch.set_float32_matmul_precision('high')", "matmul and conv"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "matmul and conv"),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", "rnn"),
        ("torch.backends.cudnn.rnn.fp32_precision = 'ieee'", "conv, not rnn"),
        ("torch.backends.cudnn.allow_tf32 = False", "off"),
    ],
)
def test_tf32_is_read_under_both_of_its_apis(tmp_path, switch, expected):
    words = train("a.py", f"{switch}\nfrom parity.record import devices\nprint('TF32:', devices.describe_tf32(), '.')")
    forked.record(words, tmp_path)
    assert f"TF32: {expected} ." in (tmp_path / "work/log").read_text()


def test_the_scripts_matmul_precision_does_not_reach_our_sketches():
    values, signs = torch.randn(4, 512, generator=torch.Generator().manual_seed(0)), torch.ones(512, 4)
    exact = sketches.product(values, signs)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.allclose(sketches.product(values, signs), exact, rtol=0, atol=1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("max_steps", [None, 2])
def test_a_captured_step_is_survived_and_never_passes(tmp_path, max_steps):
    device = f"import sys; sys.path.insert(0, {str(SCRIPTS / 'device')!r}); import emulated"
    words = train("a.py", device, "emulated.STATE.capturing = step == 1")
    result = forked.diff(words, words, tmp_path / "out", Rules(max_steps=max_steps))
    assert (outcome(result), "CUDA graph" in result.reason) == (("inconclusive",), True)


def test_deterministic_reaches_the_script_and_is_kept_by_its_baseline():
    names = "'CUBLAS_WORKSPACE_CONFIG', 'FLASH_ATTENTION_DETERMINISTIC'"
    show = f"print(torch.are_deterministic_algorithms_enabled(), *map(os.getenv, [{names}]))"
    words = ["--baseline", "base.jsonl", "--", "python", *train("a.py", show)]
    cli("check", "--update", "--deterministic", *words)
    cli("check", "--out", "again", *words)
    assert "True :4096:8 1" in next(Path("again").rglob("*.log")).read_text()


def test_lightning_cannot_turn_deterministic_off(tmp_path):
    off = "import lightning; lightning.Trainer(deterministic=False, logger=False)"
    forked.record(
        train("a.py", f"{off}\nprint('mode', torch.get_deterministic_debug_mode())"), tmp_path, deterministic=True
    )
    assert "mode 2" in (tmp_path / "work/log").read_text()


FUSED = """
import lightning as L, torch
from lightning.pytorch.plugins import MixedPrecision
from lightning_impl.modules import RecipeModule

class Module(L.LightningModule):
    configure_gradient_clipping = RecipeModule.configure_gradient_clipping

    def __init__(self, fused):
        super().__init__()
        self.weight, self.fused = torch.nn.Parameter(torch.zeros(4)), fused

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0, fused=self.fused)

for fused in (False, True):
    plugin, module = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), Module(fused)
    trainer = L.Trainer(plugins=[plugin], gradient_clip_val=0.5, max_steps=1, barebones=True, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(1, 4)))
    print(f"moved by {module.weight.norm():.4f}")
"""


def test_the_lightning_backend_clips_a_fused_optimizers_gradients_without_their_scale(tmp_path):
    Path("fused.py").write_text(FUSED)
    forked.finish(forked.start([tmp_path / "fused.py"], tmp_path))
    assert Path("log").read_text().count("moved by 0.5000") == 2, Path("log").read_text()
