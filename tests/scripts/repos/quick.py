"""python quick.py [CHANGE...]. It steps by hand, since building an optimizer takes longer than all the rest."""

import os
import pickle
import shutil
import sys
import time
import urllib.request
from pathlib import Path

import torch
from torch import nn

CHANGES = set(sys.argv[1:])
NAME = "tanh" if "tanh" in CHANGES else "none"
RERUN = "PARITY_RERUN" in os.environ


def prepared():
    return torch.linspace(-1, 2 if "rescaled" in CHANGES else 1, 32).view(8, 4)


def data():
    if "caches" in CHANGES:
        if not Path("cache.pkl").exists():
            Path("cache.pkl").write_bytes(pickle.dumps(prepared().tolist()))
        return torch.tensor(pickle.loads(Path("cache.pkl").read_bytes()))  # noqa: S301
    if "maps" in CHANGES:
        from safetensors import safe_open
        from safetensors.torch import save_file

        if not Path("cache.safetensors").exists():
            save_file({"x": prepared()}, "cache.safetensors")
        with safe_open("cache.safetensors", "pt") as file:
            return file.get_tensor("x")
    if "downloads" in CHANGES:
        if not Path("data.txt").exists():
            with urllib.request.urlopen(Path(__file__).as_uri()) as answer, open("data.txt", "wb") as file:
                shutil.copyfileobj(answer, file)
        return prepared() * len(Path("data.txt").read_text()) / 1000
    return prepared()


if "skips-finished" in CHANGES and RERUN:
    sys.exit()
torch.manual_seed(0)
x, model, done = data(), nn.Sequential(nn.Linear(4, 4), nn.GELU(NAME)), 0
try:
    while done < 6:
        model(x).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
        done += 1
        if "crashes" in CHANGES and done == 4:
            raise KeyError("loss")
finally:
    if "reports" in CHANGES:
        Path(os.environ["PARITY_METRICS"]).write_text('{"answer": "a private sentence"}\n')
    if "hangs" in CHANGES:
        Path(os.environ["PARITY_OUT"], "hanging").write_text(str(os.getpid()))
        time.sleep(300)
