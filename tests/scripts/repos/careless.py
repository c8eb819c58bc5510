"""python careless.py [CHANGE...]. It ruins the files around it: in a rerun, or with `always` in every start."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

CHANGES = set(sys.argv[1:])
RUINS = "always" in CHANGES or "PARITY_RERUN" in os.environ
OUT = Path(os.environ["PARITY_OUT"])

with open("starts.log", "a") as file:
    print("once", file=file)
os.makedirs("outputs", exist_ok=True)
# A view may have caught the other job's database in the middle of a transaction.
with contextlib.suppress(sqlite3.Error), sqlite3.connect("results.db") as database:
    database.execute("delete from rows" if RUINS else "select * from rows").fetchall()
if RUINS:
    shutil.rmtree("outputs", ignore_errors=True)
    Path("notes.txt").write_text("ruined")
    subprocess.run(["sh", "-c", "cp a.pt b.pt; rm c.txt; echo x >> ../d.txt"])
    if "hangs" in CHANGES:
        stray = subprocess.run(["sh", "-c", "setsid sleep 300 >/dev/null & echo $!"], stdout=subprocess.PIPE)
        (OUT / "hanging").write_bytes(stray.stdout)
        time.sleep(300)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.GELU("tanh" if "tanh" in CHANGES else "none"))
batches = list(torch.linspace(-1, 1, 96).view(6, 4, 4))
# Building an optimizer takes longer than all the rest.
optimizer = torch.optim.SGD(model.parameters(), 0.1) if "optimizer" in CHANGES else None
if "resumes" in CHANGES:
    model.load_state_dict(torch.load(OUT / "half.pt", weights_only=True))
    del batches[:3]
for step, x in enumerate(torch.utils.data.DataLoader(batches, batch_size=None), 1):
    model(x).square().mean().backward()
    if optimizer:
        optimizer.step()
    else:
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    model.zero_grad()
    if step == 3 and "saves-half" in CHANGES:
        torch.save(model.state_dict(), OUT / "half.pt")
if RUINS:
    torch.save(model.state_dict(), "model.pt")
