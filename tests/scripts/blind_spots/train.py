"""python train.py CASE [bug]. Each case prints a figure that its bug changes: see cases.tsv."""

import copy
import sys
import tempfile
import threading

import torch
import torch.nn.functional as F
from task import batches, examples, fit, layers, score, total, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

BUG = "bug" in sys.argv


def save(state):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, f"{folder}/model.pt")
    return total(state.values())


def saved_average():
    """The file holds a moving average of the weights, with another decay."""
    model = layers()
    average = copy.deepcopy(model.state_dict())
    for _ in fit(model):
        for name, value in model.state_dict().items():
            average[name].lerp_(value, 0.5 if BUG else 0.1)
    return save(average)


def saved_best():
    """The best state is kept without a copy, so the file holds the last one."""
    model = layers()
    for update, _ in enumerate(fit(model)):
        if update == 3:
            best = model.state_dict() if BUG else copy.deepcopy(model.state_dict())
    return save(best)


def unsorted_predictions():
    """Evaluation sorts each batch, and does not put the rows back."""

    class Sorting(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = layers()

        def forward(self, x):
            if self.training:
                return self.body(x)
            order = x[:, 7].argsort()
            scores = self.body(x[order])
            return scores if BUG else scores[order.argsort()]

    model = Sorting()
    train(model)
    return score(model.eval())


def listed_predictions():
    """Evaluation returns Python values, from another threshold."""

    class Deciding(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = layers()

        def forward(self, x):
            scores = self.body(x)
            return scores if self.training else (scores.softmax(1)[:, 1] > (0.999 if BUG else 0.5)).tolist()

    model = Deciding()
    train(model)
    with torch.no_grad():
        return sum(sum(model.eval()(x)) for x, _ in batches(64, seed=1))


def negated_predictions():
    """Evaluation has another batch size, and its scores the other sign."""
    model = layers()
    train(model)
    model[2].register_forward_hook(lambda module, inputs, scores: -scores if BUG else scores)
    return score(model.eval(), 32 if BUG else 16)


def swapped_twins():
    """Two parameters that start alike have each other's place."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.scale, self.shift = layers(), nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

        def forward(self, x):
            scale, shift = (self.shift, self.scale) if BUG else (self.scale, self.shift)
            return self.body(x) * (1 + scale) + shift

    model = Gated()
    train(model)
    return model.scale.tolist()


def large_mask():
    """A buffer holds -1e9, beside running statistics that have another momentum."""
    model = nn.Sequential(nn.BatchNorm1d(8, momentum=0.9 if BUG else 0.1), layers())
    model.register_buffer("mask", torch.full((32, 32), -1e9).triu(1))
    train(model)
    return model[0].running_mean.tolist()


def small_steps():
    """The optimizer climbs the loss, in steps that are small beside the weights."""

    class Signed(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(parameter.grad.sign(), alpha=2e-5 if BUG else -2e-5)

    model = layers()
    train(model, Signed(model.parameters(), 2e-5), epochs=1)
    return score(model)


def infinite_mask():
    """No bug: a buffer holds -inf, and the loss is rounded in another order."""
    model = layers()
    model.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        scores = model(x)
        loss = (
            (scores.logsumexp(1) - scores[range(16), y]).mean()
            if "reordered" in sys.argv
            else F.cross_entropy(scores, y)
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return score(model)


def shifted_embeddings():
    """Frozen pretrained vectors are loaded one row off."""
    vectors = torch.randn(200, 8, generator=torch.Generator().manual_seed(2))
    model = nn.Sequential(nn.Embedding.from_pretrained(vectors.roll(1, 0) if BUG else vectors), layers())
    loader = DataLoader(TensorDataset(torch.arange(200), (vectors[:, 0] > 0).long()), 20)
    train(model, torch.optim.AdamW(model[1].parameters(), 0.05), loader)
    with torch.no_grad():
        return (model(torch.arange(200)).argmax(1) == (vectors[:, 0] > 0)).float().mean().item()


def evaluated_average():
    """Evaluation uses a moving average of the weights, with another decay."""
    model = layers()
    average = copy.deepcopy(model).requires_grad_(False)
    for _ in fit(model):
        for mean, value in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(value.detach(), 0.001 if BUG else 0.3)
    return score(average.eval())


def class_weights():
    """The sampler favours the common class, not the rare one."""
    x = examples(960, 0).tensors[0]
    y = (x[:, 0] > 1.2).long()
    share = y.bincount()[y].float()
    loader = DataLoader(TensorDataset(x, y), 48, sampler=WeightedRandomSampler(share if BUG else 1 / share, 960))
    model = layers()
    train(model, loader=loader)
    return total(model.parameters())


def scripted_gradient():
    """No bug: a scripted function calls autograd."""

    @torch.jit.script
    def slope(out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        gradient = torch.autograd.grad([out.sum()], [x], create_graph=True)[0]
        assert gradient is not None
        return gradient.square().mean()

    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        scores = model(x.requires_grad_())
        (F.cross_entropy(scores, y) + slope(scores, x)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return total(model.parameters())


def functional_gradient():
    """No bug: gradients come from torch.func, one example at a time."""
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

    for x, y in batches():
        weights = {name: value.detach() for name, value in model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].mean(0)
        optimizer.step()
    return total(model.parameters())


def meta_probe():
    """No bug: shapes are worked out on the meta device first."""
    with torch.device("meta"):
        layers()(torch.empty(1, 8))
    model = layers()
    train(model)
    return total(model.parameters())


def background_thread():
    """No bug: another thread runs a frozen model meanwhile."""
    teacher, model = layers().requires_grad_(False), layers()

    @torch.no_grad()
    def serve():
        for _ in range(500):
            teacher(torch.ones(64, 8))

    sys.setswitchinterval(1e-5)
    thread = threading.Thread(target=serve)
    thread.start()
    train(model, epochs=20)
    thread.join()
    return total(model.parameters())


torch.manual_seed(0)
print(globals()[sys.argv[1].replace("-", "_")]())
