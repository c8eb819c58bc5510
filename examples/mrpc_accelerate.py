"""Fine-tunes BERT on MRPC with Accelerate: torchrun --nproc-per-node 2 mrpc_accelerate.py"""

import argparse
import csv
import math
from collections.abc import Iterator
from typing import Any

import datasets
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Sampler


def load_pairs(folder: str | None) -> datasets.DatasetDict:
    if folder is None:
        return datasets.load_dataset("nyu-mll/glue", "mrpc")
    files = {"train": f"{folder}/train.tsv", "validation": f"{folder}/dev.tsv"}
    names = ["label", "id1", "id2", "sentence1", "sentence2"]
    return datasets.load_dataset("csv", data_files=files, sep="\t", quoting=csv.QUOTE_NONE, names=names, header=0)


class Shuffle(Sampler[int]):
    """The whole data set's order, which `prepare` shards among the ranks. It depends only on the seed and the epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed, self.epoch = size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(self.size, generator=torch.Generator().manual_seed(self.seed + self.epoch)).tolist())


@torch.no_grad()
def evaluate(accelerator: Accelerator, model: Any, loader: DataLoader) -> dict[str, float]:
    model.eval()
    gathered = [accelerator.gather_for_metrics((model(**batch).logits.argmax(-1), batch["labels"])) for batch in loader]
    model.train()
    predicted, actual = map(torch.cat, zip(*gathered, strict=True))
    f1 = 2 * (predicted * actual).sum() / (predicted + actual).sum().clamp(min=1)
    return {"accuracy": (predicted == actual).float().mean().item(), "f1": f1.item()}


def main(args: argparse.Namespace) -> None:
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),  # Without it, ranks on a CPU form no group, and each trains alone.
        gradient_accumulation_steps=args.accumulate,
        step_scheduler_with_optimizer=False,  # Or the schedule would advance once for each rank.
        log_with=args.tracker,
        project_dir=args.out,
    )
    accelerator.init_trackers("mrpc")
    with accelerator.local_main_process_first():
        pairs, tokenizer = load_pairs(args.data), transformers.AutoTokenizer.from_pretrained(args.model)

    def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        texts = [[row[name] for row in rows] for name in ("sentence1", "sentence2")]
        tokens = tokenizer(*texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([row["label"] for row in rows])}

    def make_loader(split: str, order: Shuffle | None = None) -> DataLoader:
        private = torch.Generator()  # Or iter() draws from dropout's stream.
        return DataLoader(pairs[split], args.batch_size, sampler=order, collate_fn=collate, generator=private)

    set_seed(args.seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2).train()
    for parameter in model.parameters():  # Memory-mapped weights are misaligned, which changes last bits.
        parameter.data = parameter.data.clone()
    optimizer, order = (
        torch.optim.AdamW(model.parameters(), args.learning_rate),
        Shuffle(len(pairs["train"]), args.seed),
    )
    model, optimizer, loader, validation = accelerator.prepare(
        model, optimizer, make_loader("train", order), make_loader("validation")
    )
    updates = math.ceil(len(loader) / args.accumulate) * args.epochs
    schedule = accelerator.prepare(transformers.get_linear_schedule_with_warmup(optimizer, args.warmup_steps, updates))

    torch.manual_seed(args.seed + accelerator.process_index)
    update = 0
    for epoch in range(args.epochs):
        order.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                schedule.step()
                update += 1
                accelerator.log({"train_loss": loss.item()}, step=update)
        metrics = evaluate(accelerator, model, validation)
        accelerator.log(metrics, step=update)
        accelerator.print(f"epoch {epoch + 1}: {metrics}")
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(f"{args.out}/model")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--data", help="a folder with GLUE's train.tsv and dev.tsv; default: the Hub's copy")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="for each device")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--warmup-steps", type=int, default=50)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--out", default="mrpc-accelerate")
    parser.add_argument("--tracker", help="such as tensorboard or wandb")
    main(parser.parse_args())
