"""What leaves the device in an update, by the scheme for accelerators: python benchmarks/transfers.py

It runs that scheme on CPU tensors, on an untrained BERT-base, and counts what would be copied.
"""

import tempfile

import torch
import transformers

from parity.record import hooks
from parity.record.config import RecordConfig
from parity.record.digest import tensors

copies: list[int] = []


def counted(tensor: torch.Tensor) -> torch.Tensor:
    copies.append(tensor.nbytes)
    return tensor


if __name__ == "__main__":
    tensors.to_host = counted
    with tempfile.TemporaryDirectory() as folder:
        hooks.install(RecordConfig(trace=folder, pulse=folder, scheme="folded"))
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
        optimizer, size = torch.optim.AdamW(model.parameters()), sum(each.nbytes for each in model.parameters())
        for _ in range(3):
            copies.clear()
            model(torch.randint(1000, (2, 32)), labels=torch.randint(2, (2,))).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(f"bytes copied in an update, to the model's size: {sum(copies) / size:.4f}; each copy's bytes: {copies}")
