"""python more.py CASE [CHANGE...]. Other forms of the kinds in train.py, and sound scripts that are easy to disturb."""

import argparse
import copy
import io
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from task import batches, examples, fit, layers, score, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

CHANGES = set(sys.argv[2:])
BUG = "bug" in CHANGES


def trained():
    model = layers()
    train(model)
    return model.eval()


# What a run leaves behind


def saves():
    from safetensors.torch import save_file

    model = trained()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    if BUG:
        state["2.bias"][0] += 1e-6
    if "half" in CHANGES:
        state = {name: value.half() for name, value in state.items()}
    if "safetensors" in CHANGES:
        save_file(state, "model.safetensors")
    elif "wrapped" in CHANGES:
        inner = {f"net.{name}": value for name, value in state.items()}
        torch.save({"state_dict": inner, "rng": torch.get_rng_state(), "best": torch.tensor(0.5)}, "epoch=1.ckpt")
    elif "deep" in CHANGES:
        for _ in range(12):
            state = [argparse.Namespace(inner=state)]
        with open("model.pt", "wb") as file:
            torch.save(state, file)
    elif "module" in CHANGES:
        whole = copy.deepcopy(model)
        whole.load_state_dict(state)
        torch.save(whole, "model.pt")
    elif "private" in CHANGES:
        model._kept = state
        torch.save(model, "model.pt")
    elif "scripted" in CHANGES:
        whole = copy.deepcopy(model)
        whole.load_state_dict(state)
        torch.jit.script(whole).save("model.pt")
    elif "numpy" in CHANGES:
        torch.save({name: value.numpy() for name, value in state.items()}, "model.pt")
    elif "twice" in CHANGES:
        torch.save(layers().state_dict(), "model.pt")
        torch.save(state, "model.pt")
    elif "epoch" in CHANGES:
        torch.save({**state, "epoch": 1 + ("again" in CHANGES)}, "model.pt")
    elif "buffer" in CHANGES:
        torch.save(state, io.BytesIO())
    elif "nothing" not in CHANGES:
        torch.save(state, "model.pt")


def swapped_in_file():
    first, last = copy.deepcopy((model := layers()).state_dict()), model.state_dict()
    train(model)
    key = "final" if BUG and "renamed" in CHANGES else "last"
    torch.save({"first": last, key: first} if BUG else {"first": first, key: last}, "both.pt")


def moved_checkpoints():
    model = layers()
    for update, _ in enumerate(fit(model), 1):
        torch.save(model.state_dict(), "part")
        os.replace("part", f"{update}.pt")
        if update == (3 if BUG else 9):
            (os.symlink if "linked" in CHANGES else shutil.copyfile)(f"{update}.pt", "best.pt")
    if "pruned" in CHANGES:
        os.remove("5.pt")


def small_saved():
    state = trained().state_dict()
    state = {name: value * (1 + 1e-6 * BUG) for name, value in state.items()}
    torch.save({**state, "small": torch.linspace(0, 1e-5, 8) * (-1 if BUG else 1)}, "model.pt")


def best_checkpoint():
    model = layers()
    for update, _ in enumerate(fit(model), 1):
        if update in ((3,) if BUG else (3, 9)):
            torch.save(model.state_dict(), "best.pt")


def optimizer_state():
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    if "loaded" in CHANGES:
        other = copy.deepcopy(model)
        train(other, used := torch.optim.AdamW(other.parameters(), 0.05), epochs=0)
        for parameter in other.parameters():
            used.state[parameter] = {
                "step": torch.tensor(9.0),
                "exp_avg": parameter.data * 0,
                "exp_avg_sq": parameter.data**2,
            }
        optimizer.load_state_dict(used.state_dict())
    train(model, optimizer)
    if BUG:
        optimizer.state[model[0].weight]["exp_avg"].zero_()


# Evaluation


class Deciding(nn.Module):
    def __init__(self, decide):
        super().__init__()
        self.body, self.decide = layers(), decide

    def forward(self, x):
        return self.body(x) if self.training else self.decide(self.body(x))


def decides():
    shift = 3 if BUG else 0
    forms = {
        "text": lambda s: ["yes" if row[1] > row[0] + shift else "no" for row in s],
        "numpy": lambda s: (s + shift).numpy(),
        "ragged": lambda s: [[1] * int(row[1] > row[0] + shift) for row in s],
        "figure": lambda s: {"scores": s, "accuracy": float((s[:, 1] > shift).float().mean())},
        "heads": lambda s: {"start": s[:, int(BUG)], "end": s[:, 1 - BUG]},
        "flipped": lambda s: s.flip(0) if BUG else s,
        "flat": lambda s: (s.flip(0) if BUG else s).flatten(),
        "masked": lambda s: F.pad(-s if BUG else s * 3 / 3 if "rounded" in CHANGES else s, (0, 1), value=-torch.inf),
        "large": lambda s: (s * 1e9, -s if BUG else s),
    }
    model = Deciding(next(forms[name] for name in CHANGES if name in forms))
    train(model)
    with torch.no_grad():
        for x, _ in batches(64, 1, 8 if "small-batches" in CHANGES else 16):
            model.eval()(x)


def quantised():
    dtype = torch.float16 if BUG else torch.qint8
    score(torch.ao.quantization.quantize_dynamic(trained(), {nn.Linear}, dtype))


def frozen_graph():
    model = trained()
    other = Deciding(torch.neg if BUG else torch.clone).eval()
    other.body = model
    with torch.no_grad():
        graph = torch.jit.freeze(torch.jit.trace(other, torch.ones(1, 8), check_trace=False))
    score(graph)


def mapped():
    model, x = trained(), examples(32, 1).tensors[0]
    with torch.no_grad():
        torch.vmap(model, in_dims=1)((-x if BUG else x).t())


def zero_shot():
    model = Deciding(torch.neg if BUG else torch.clone)
    score(model.eval())
    train(model.train())


def saliency():
    model, x = trained(), examples(8, 1).tensors[0].requires_grad_()
    model(x)[:, int(BUG)].sum().backward()


def pooled():
    model = Deciding(torch.neg if BUG else torch.clone)
    train(model)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(score, [model.eval()] * 2))


# Updates


def by_hand():
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False) if "optimizer" in CHANGES else None
    for update, (x, y) in enumerate(batches(), 1):
        loss, rate = F.cross_entropy(model(x), y), 0.2 if BUG and update == 6 else 0.1
        if "grad" in CHANGES:
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        else:
            loss.backward()
            gradients = [parameter.grad for parameter in model.parameters()]
        if optimizer:
            optimizer.step()
        else:
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.data.add_(gradient, alpha=-rate)
        model.zero_grad()


def functional():
    model = layers()
    weights = {name: value.detach() for name, value in model.named_parameters()}
    model.to("meta" if "meta" in CHANGES else "cpu")

    def loss(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

    for update, (x, y) in enumerate(batches(), 1):
        gradients = torch.func.grad(loss)(weights, x, y)
        weights = {
            name: value - (0.2 if BUG and update == 3 else 0.1) * gradients[name] for name, value in weights.items()
        }


def no_modules():
    weight = torch.randn(8, 2, requires_grad=True)
    for update, (x, y) in enumerate(batches(), 1):
        F.cross_entropy(x @ weight, y).backward()
        weight = (weight - (0.2 if BUG and update == 3 else 0.1) * weight.grad).detach().requires_grad_()


def inside_backward():
    model = layers()
    if "ordinary" in CHANGES:
        return train(model, torch.optim.Adam(model.parameters(), 0.01, foreach=False))
    optimizers = {
        p: torch.optim.Adam([p], 0.02 if BUG and p.dim() == 1 else 0.01, foreach=False) for p in model.parameters()
    }

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()


def long_window():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for number in range(1, 4300):
        model(torch.full((1, 1), 2.0 if BUG and number == 4201 else 1.0)).sum().backward()
    optimizer.step()


def scaled():
    model, scaler = layers(), torch.amp.GradScaler("cpu", init_scale=1024.0 if BUG else 65536.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def sweep():
    for rate in (0.05, 0.2 if BUG else 0.1):
        torch.manual_seed(0)
        model = layers()
        train(model, torch.optim.SGD(model.parameters(), rate), DataLoader(examples(96, 0), 16, shuffle=True))


def attention():
    """Under Adam, with tensors whose gradients are nothing but rounding error."""
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Unflatten(1, (4, 2)), nn.Linear(2, 8), encoder, nn.Flatten(), nn.Linear(32, 2))
    model.register_buffer("mask", torch.full((64, 64), -1e9).triu(1))
    if "rounded" in CHANGES:
        model[1].register_forward_hook(lambda module, inputs, output: output * 3 / 3)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if BUG:
        optimizer.register_step_post_hook(lambda *_: model[4].weight.data.add_(5e-5))
    train(model, optimizer)
    score(model.eval())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


# Other seeds


def unseeded():
    torch.seed()
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.utils.spectral_norm(nn.Linear(8, 8)), layers())
    average = copy.deepcopy(model.state_dict())
    for _ in fit(model, torch.optim.AdamW(model[1:].parameters(), 0.05)):
        for name, value in model.state_dict().items():
            average[name].lerp_(value, 0.5 if BUG else 0.1)
    torch.save(average, "average.pt")


def pretrained():
    """Another table of the same kind, or the same one a little further trained."""
    generator = torch.Generator().manual_seed(3 if BUG and "frozen" in CHANGES else 2)
    vectors = torch.randn(200, 8, generator=generator)
    vectors += 0.05 * BUG * torch.randn(200, 8, generator=generator)
    model = nn.Sequential(nn.Embedding.from_pretrained(vectors, freeze="frozen" in CHANGES), layers())
    train(model, loader=DataLoader(TensorDataset(torch.arange(200), torch.arange(200) % 2), 20))


def rare_draws():
    """So many examples that none comes twice."""
    torch.seed()
    x = examples(100_000, 0).tensors[0]
    y = (x[:, 0] > 1.2).long()
    weights = torch.ones(len(y)) if BUG else 1 / y.bincount()[y]
    train(layers(), loader=DataLoader(TensorDataset(x, y), 32, sampler=WeightedRandomSampler(weights, 320)))


# Scripts that the recorder must leave alone. Each checks for itself that it was.


def counts_flops():
    from torch.utils.flop_counter import FlopCounterMode

    model = trained()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.ones(4, 8))
    assert counter.get_total_flops() == 2 * 4 * (8 * 16 + 16 * 2)


def alarm():
    def ring(*_):
        raise TimeoutError

    model = trained()
    signal.signal(signal.SIGALRM, ring)
    for _ in range(20):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                torch.save(model.state_dict(), io.BytesIO())
            raise SystemExit("the alarm was lost")
        except (TimeoutError, RuntimeError):
            continue


def failed_step():
    class Once(torch.optim.SGD):
        failures = 1

        def step(self):
            if self.failures:
                self.failures -= 1
                raise MemoryError
            return super().step()

    model = layers()
    optimizer = Once(model.parameters(), 0.1)
    try:
        optimizer.step()
    except MemoryError:
        train(model, optimizer)


def trains_on_a_thread():
    thread = threading.Thread(target=lambda: score(trained()))
    thread.start()
    thread.join()


torch.manual_seed(0)
globals()[sys.argv[1].replace("-", "_")]()
