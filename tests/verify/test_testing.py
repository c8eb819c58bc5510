"""parity.testing.assert_equivalent, on modules and functions in this process."""

import copy
import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parity import UsageError
from parity.testing import assert_equivalent

pytestmark = pytest.mark.filterwarnings("error:.*does not run in float64")


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assert_equivalent(*args, **kwargs)
    return " ".join(str(caught.value).split())


def drawn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), **options)


class Scaled(torch.autograd.Function):
    """silu(x) * gain, with a fault in one of its gradients if asked."""

    @staticmethod
    def forward(context, x, gain, fault):
        context.save_for_backward(x, gain)
        context.fault = fault
        return x * x.sigmoid() * gain

    @staticmethod
    def backward(context, gradient):
        (x, gain), fault = context.saved_tensors, context.fault
        slope = x.sigmoid() * (1 + x * (1 - x.sigmoid()) * (0.999 if fault == "input" else 1))
        for_gain = (gradient * F.silu(x)).flatten(0, -2)[fault == "weight" :].sum(0)
        return gradient * gain * slope, for_gain, None


class Net(nn.Module):
    def __init__(self, way="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.first, self.last = way, nn.Linear(6, 10), nn.Linear(10, 4)
        self.gain = nn.Parameter(torch.rand(10))

    def forward(self, x):
        x = self.first(x)
        if self.way == "plain":
            return self.last(F.silu(x) * self.gain)
        if self.way == "detached":
            return self.last(x * x.sigmoid().detach() * self.gain)
        return self.last(Scaled.apply(x, self.gain, self.way))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_backward_passes(dtype):
    assert_equivalent(Net().to(dtype), Net("fused").to(dtype), drawn(3, 5, 6, dtype=dtype, requires_grad=True))


@pytest.mark.parametrize(
    ("way", "says"),
    [
        ("input", ["first that of x", "port has its own backward", "return gradient * gain * slope"]),
        ("weight", ["first that of gain", "port has its own backward", "return gradient * gain * slope"]),
        ("detached", ["port stops the gradient", "x.sigmoid().detach()"]),
    ],
)
def test_a_wrong_backward_is_found_only_if_an_input_asks_for_gradients(way, says):
    models, x = (Net().bfloat16(), Net(way).bfloat16()), drawn(3, 5, 6).bfloat16()
    assert_equivalent(*models, x)
    message = failure(*models, x.requires_grad_())
    assert "not equivalent: gradient" in message and all(words in message for words in says), message


def attention(q, k, v, diagonal=0):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(torch.ones_like(scores).tril(diagonal) == 0, -1e9).softmax(-1) @ v


def test_two_functions():
    fused, inputs = functools.partial(F.scaled_dot_product_attention, is_causal=True), drawn(3, 2, 4, 7, 8).bfloat16()
    assert_equivalent(attention, fused, *(each.requires_grad_() for each in inputs.clone().detach()))
    assert "`tril`" in failure(functools.partial(attention, diagonal=1), fused, *inputs)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.cache, self.seen, self.table = torch.zeros(2, 5, 6), [], None

    def forward(self, x):
        self.table = torch.ones(6) if self.table is None else self.table
        self.seen.append(x.mul_(2))
        self.cache[0].add_(self.layers(x))
        return self.cache[0] * self.table


@pytest.mark.parametrize("wrapped", [False, True])
def test_everything_is_left_as_it_was(wrapped):
    models, x = (Stateful(), Stateful()), drawn(5, 6)
    before, random_state, pointer = copy.deepcopy(models[1].state_dict()), torch.get_rng_state(), x.data_ptr()
    patched = torch.finfo, torch.load, torch.set_default_dtype, nn.Module.__call__
    assert_equivalent(models[0], (lambda x: models[1](x)) if wrapped else models[1], x, gradients=True)
    for model in models:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert (model.seen, model.table, model.cache.dtype, model.training) == ([], None, torch.float32, True)
        assert not model.cache.any() and not model.cache.requires_grad
        assert all(each.grad is None and not each._backward_hooks for each in model.parameters())
    assert torch.equal(x, drawn(5, 6)) and x.data_ptr() == pointer and torch.equal(torch.get_rng_state(), random_state)
    assert patched == (torch.finfo, torch.load, torch.set_default_dtype, nn.Module.__call__)
    assert torch.get_default_dtype() is torch.float32 and not torch._C._len_torch_function_stack()
    assert not nn.modules.module._global_forward_pre_hooks


def test_weights_in_a_narrower_type_are_no_fault_and_hide_none():
    narrow, x = Net().bfloat16(), drawn(4, 6).bfloat16().float()
    assert_equivalent(Net(), lambda x: narrow(x.bfloat16()), x)
    assert "not equivalent" in failure(Net(), lambda x: narrow(x.bfloat16() + 1e-4), x)


class Folded(nn.Module):
    def __init__(self, folds, eps=1e-5):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.eps = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), eps
        nn.init.uniform_(self.norm.running_var, 0.5, 2)
        self.eval()
        if folds:
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().flatten(1)
        return F.layer_norm(x, x.shape[1:], eps=self.eps)


def test_the_rounding_of_a_folded_weight_is_no_fault():
    x = drawn(2, 3, 6, 6)
    assert_equivalent(Folded(False), Folded(True), x)
    assert "layer_norm: eps 1e-05 0.0001" in failure(Folded(False), Folded(True, 1e-4), x)
    message = failure(Folded(False).bfloat16(), Folded(True).bfloat16(), x.bfloat16())
    assert "cannot tell" in message and "which is bfloat16" in message, message


def test_a_constant_that_is_written_out_is_no_fault():
    def written(x):
        return 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x**3)))

    assert_equivalent(nn.GELU("tanh"), written, drawn(4, 50))
    assert "not equivalent" in failure(nn.GELU(), written, drawn(4, 50))


@torch.library.custom_op("parity_tests::softplus", mutates_args=())
def kernel(x: torch.Tensor, beta: float) -> torch.Tensor:
    if x.dtype is not torch.float32:
        raise RuntimeError("only float32")
    return F.softplus(x, beta)


def test_a_kernel_with_no_float64_is_one_operator():
    def plain(x):
        return F.softplus(x * 3).cumsum(-1)

    assert_equivalent(plain, lambda x: kernel(x * 3, 1.0).cumsum(-1), drawn(4, 9))
    assert "kernel(x * 3, 1.01)" in failure(plain, lambda x: kernel(x * 3, 1.01).cumsum(-1), drawn(4, 9))


def test_a_kernel_that_misreads_float64_is_judged_as_it_is():
    def misreads(x):
        return (x * 1.001).tanh() if x.dtype is torch.float32 else x.flip(-1)

    assert re.search(r"outputs differ by about 0\.000\d+ of", failure(torch.tanh, misreads, drawn(4, 9)))


def test_a_pass_says_what_it_covers():
    def narrow(x):
        assert x.dtype is torch.float32
        return x.tanh()

    said = assert_equivalent(lambda x: (x.tanh(), x.sum(-1)), torch.tanh, drawn(4, 9))
    assert said[-1] == "Not covered: the output 1, which only reference has."
    with pytest.warns(UserWarning, match="port does not run in float64"):
        assert_equivalent(torch.tanh, narrow, drawn(4, 9, requires_grad=True))


def test_a_recurrent_layer_against_its_cell():
    torch.manual_seed(0)
    layer, cell = nn.GRU(6, 5, batch_first=True), nn.GRUCell(6, 5)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})

    def stepped(x):
        states = [None]
        for step in x.unbind(1):
            states.append(cell(step, states[-1]))
        return torch.stack(states[1:], 1)

    assert_equivalent(layer, stepped, drawn(2, 7, 6, requires_grad=True))


@pytest.mark.parametrize(
    ("port", "says"),
    [
        (lambda x: x.tanh().roll(1, -1), "not equivalent: forward"),
        (lambda x: x.tanh().flip(0), "not equivalent: forward"),
        (lambda x: x.tanh().log(), "port first makes a NaN"),
        (lambda x: x.tanh()[:, :5], "cannot be paired"),
        (lambda x: x.tanh()[:1], "cannot be paired"),
        (lambda x: None, "port runs no torch model"),
        (lambda x: x.tanh() * (1.01 if x.dtype is torch.float32 else 1), "not equivalent: precision"),
    ],
)
def test_what_must_not_pass(port, says):
    assert says in failure(torch.tanh, port, drawn(4, 9))


def test_a_second_output_counts_and_nan_on_both_sides_is_no_pass():
    assert "outputs (1) differ" in failure(lambda x: (x.sin(), x.cos()), lambda x: (x.sin(), x.tan()), drawn(4, 9))
    assert "outputs (1) differ" in failure(lambda x: (x.sin(), x.sum()), lambda x: (x.sin(), x.mean()), drawn(4, 9))
    assert "hold NaN" in failure(torch.log, torch.log, drawn(4, 9))


def test_a_failure_in_following_values_costs_only_the_line(monkeypatch):
    monkeypatch.setattr("parity.record.values.tracer.steps_inside", None)
    assert_equivalent(torch.tanh, torch.tanh, drawn(4, 9))
    assert "not equivalent: forward" in failure(torch.tanh, torch.sin, drawn(4, 9))
    assert "failed to follow" in failure(torch.tanh, torch.tanh, drawn(4, 9, requires_grad=True))


def test_bad_input():
    with pytest.raises(UsageError, match="the port must be a module or a function, not str"):
        assert_equivalent(torch.tanh, "tanh", drawn(2))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        assert_equivalent(Net(), Net(), drawn(4, 9))
    assert not torch._C._len_torch_function_stack()
