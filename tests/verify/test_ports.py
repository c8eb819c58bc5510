"""Ports of a decoder, an encoder and a vision model, held against transformers' code, with faults planted in them."""

import copy
import functools
import re
import runpy

import pytest
import torch
import transformers
from conftest import SCRIPTS

from parity.testing import assert_equivalent

pytestmark = pytest.mark.filterwarnings("error:.*does not run in float64")
PRETRAINED = {
    "gpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
    "bert": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "dinov2": ("AutoModel", "facebook/dinov2-small"),
}
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
TINY = {
    "gpt2": {"vocab_size": 2100, "n_positions": 20, "bos_token_id": 0, "eos_token_id": 0},
    "bert": {"vocab_size": 2100, "intermediate_size": 40},
    "dinov2": {"image_size": 70, "patch_size": 14},
}

# A model, its sound source and the faulty source.
FAULTS = [
    ("gpt2", 'approximate="tanh"', 'approximate="none"'),
    ("gpt2", "scores / math.sqrt(q.shape[-1])", "scores / math.sqrt(x.shape[-1])"),
    ("gpt2", ".tril()", ".tril(1)"),
    ("gpt2", "places = torch.arange(count)", "places = torch.arange(1, count + 1)"),
    ("gpt2", "scores.softmax(-1)", "scores.softmax(-2)"),
    ("gpt2", "mixed = mixed.flatten(2)", "mixed = mixed.mT.flatten(2)"),
    ("gpt2", "x = x + self.out(mixed)", "x = normal + self.out(mixed)"),
    ("gpt2", "self.shift, 1e-5)", "self.shift, 1e-6)"),
    ("gpt2", 'old(f"attn.c_proj.{kind}").t()', 'old(f"attn.c_proj.{kind}")'),
    ("gpt2", 'state[f"second.{kind}"]', 'state[f"secnd.{kind}"]'),
    ("bert", "variance + 1e-12", "variance + 1e-5"),
    ("bert", "correction=0", "correction=1"),
    ("bert", '["token_type"][0]', '["token_type"][1]'),
    ("bert", "(q, k, v, allowed)", "(q, k, v)"),
    ("bert", "(q, k, v, allowed)", "(k, q, v, allowed)"),
    ("bert", "mixed.transpose(1, 2).flatten(2)", "mixed.reshape(x.shape)"),
    ("bert", "F.gelu(", "F.silu("),
    ("bert", "(3, self.heads, -1)).permute(2, 0, 3, 1, 4)", "(self.heads, 3, -1)).permute(3, 0, 2, 1, 4)"),
    ("bert", 'self.norm(x + self.linear(hidden, f"down{n}")', 'self.norm(self.linear(hidden, f"down{n}")'),
    ("bert", '"norm2": "output.LayerNorm"', '"norm2": "attention.output.LayerNorm"'),
    ("dinov2", 'mode="bicubic"', 'mode="bilinear"'),
    ("dinov2", "align_corners=False", "align_corners=True"),
    ("dinov2", "grid.flatten(2).mT", "grid.mT.flatten(2).mT"),
    ("dinov2", "(self.first + self.places[:, :1])", "(self.first + 0)"),
    ("dinov2", "x + mixed * self.scales[0]", "x + mixed"),
    ("dinov2", "self.down(hidden) * self.scales[1]", "self.down(hidden) * self.scales[0]"),
    ("dinov2", "F.gelu(hidden)", "hidden * torch.sigmoid(1.702 * hidden)"),
    ("dinov2", "self.attention(normal, normal, normal,", "self.attention(normal, normal, x,"),
    ("dinov2", 'projection.weight"].flatten(1)', 'projection.weight"].permute(0, 2, 3, 1).flatten(1)'),
    ("dinov2", "self.up(self.between(x))", "self.up(x)"),
]
# Each needs some part of the search that those do not.
MORE_FAULTS = [
    ("gpt2", "allowed = allowed & attention_mask", "allowed = allowed | attention_mask"),
    ("gpt2", "self.up(self.second(x))", "self.up(self.first(x))"),
    ("gpt2", "return x + self.down(hidden)", "return self.down(hidden)"),
    ("gpt2", "unflatten(-1, (self.heads, -1))", "unflatten(-1, (-1, self.heads)).mT"),
    ("gpt2", '"bqhd,bkhd->bhqk"', '"bqhd,bkhd->bhkq"'),
    ("bert", 'f"norm1{n}")', 'f"norm2{n}")'),
    ("dinov2", "permute(0, 3, 1, 2)", "permute(0, 3, 2, 1)"),
    ("dinov2", "self.between = nn.LayerNorm(width, eps=1e-6)", "self.between = nn.LayerNorm(width, eps=1e-5)"),
    ("dinov2", "-1, -1), x], 1)", "-1, -1), x][::-1], 1)"),
    (
        "dinov2",
        "self.patch, stride=self.patch).mT",
        "self.patch, stride=self.patch).reshape(len(pixel_values), 16, -1)",
    ),
    (
        "dinov2",
        "normal = self.before(x)",
        "normal = F.rms_norm(x, x.shape[-1:], self.before.weight, 1e-6) + self.before.bias",
    ),
]


@functools.cache
def reference(name, pretrained):
    kind = getattr(transformers, PRETRAINED[name][0])
    if pretrained:
        return kind.from_pretrained(PRETRAINED[name][1], dtype=torch.bfloat16)
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(name, **SIZES, **TINY[name]))
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.2
    return model.bfloat16().eval()


def inputs(name):
    generator = torch.Generator().manual_seed(1)
    if name == "dinov2":
        return {"pixel_values": torch.randn(2, 3, 56, 56, generator=generator).bfloat16()}
    mask = (torch.arange(11) < torch.tensor([[11], [7]])).long()
    return {"input_ids": torch.randint(1000, 2100, (2, 11), generator=generator) * mask, "attention_mask": mask}


def port(name, pretrained, folder, sound="", faulty=""):
    """And the line of the fault."""
    source, model = (SCRIPTS / f"models/{name}.py").read_text(), reference(name, pretrained)
    assert not sound or source.count(sound) == 1
    (path := folder / "port.py").write_text(source.replace(sound, faulty))
    built = runpy.run_path(str(path))["Port"](copy.copy(model.state_dict()), model.config)
    return built.bfloat16().eval(), source[: source.index(sound)].count("\n") + 1


BOTH = pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=[pytest.mark.network, pytest.mark.slow])])


@BOTH
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_sound_port_is_equivalent_with_its_gradients(name, pretrained, tmp_path):
    assert_equivalent(reference(name, pretrained), port(name, pretrained, tmp_path)[0], gradients=True, **inputs(name))


def test_a_layer_that_is_left_out_gets_no_fix(tmp_path):
    short, _ = port("bert", False, tmp_path, "range(self.layers):", "range(self.layers - 1):")
    with pytest.raises(AssertionError, match=r"port\s+ends,\s+and") as failure:
        assert_equivalent(reference("bert", False), short, **inputs("bert"))
    assert "encoder.layer.1." in str(failure.value) and "Fix" not in str(failure.value)


def lines_shown(name, pretrained, folder, sound, faulty):
    """For the port, and the one that holds the fault."""
    faulty_port, line = port(name, pretrained, folder, sound, faulty)
    with pytest.raises(AssertionError, match="The port is not equivalent") as failure:
        assert_equivalent(reference(name, pretrained), faulty_port, **inputs(name))
    return list(map(int, re.findall(r"^ +port +port.py:(\d+) ", str(failure.value), re.M))), line


@BOTH
@pytest.mark.parametrize(("name", "sound", "faulty"), FAULTS)
def test_a_fault_gets_its_line(name, sound, faulty, pretrained, tmp_path):
    shown, line = lines_shown(name, pretrained, tmp_path, sound, faulty)
    assert shown[0] == line, shown


@pytest.mark.parametrize(("name", "sound", "faulty"), MORE_FAULTS)
def test_more_faults_get_their_lines(name, sound, faulty, tmp_path):
    shown, line = lines_shown(name, False, tmp_path, sound, faulty)
    assert shown[0] == line, shown


def test_a_weight_is_not_blamed_for_what_a_fused_operator_does(tmp_path):
    wrong, _ = port("dinov2", False, tmp_path, "batch_first=True", "batch_first=False")
    with pytest.raises(AssertionError, match="not equivalent: forward"):
        assert_equivalent(reference("dinov2", False), wrong, **inputs("dinov2"))
