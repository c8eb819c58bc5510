"""Fine-tunes BERT on MRPC with Lightning: torchrun --nproc-per-node 2 mrpc_lightning.py"""

import argparse
import csv
import os
from typing import Any

import datasets
import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score


def load_pairs(folder: str | None) -> datasets.DatasetDict:
    if folder is None:
        return datasets.load_dataset("nyu-mll/glue", "mrpc")
    files = {"train": f"{folder}/train.tsv", "validation": f"{folder}/dev.tsv"}
    names = ["label", "id1", "id2", "sentence1", "sentence2"]
    return datasets.load_dataset("csv", data_files=files, sep="\t", quoting=csv.QUOTE_NONE, names=names, header=0)


class MrpcData(L.LightningDataModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args = args

    def prepare_data(self) -> None:
        load_pairs(self.args.data)

    def setup(self, stage: str) -> None:
        self.pairs, self.tokenizer = (
            load_pairs(self.args.data),
            transformers.AutoTokenizer.from_pretrained(self.args.model),
        )

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        texts = [[row[name] for row in rows] for name in ("sentence1", "sentence2")]
        tokens = self.tokenizer(*texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([row["label"] for row in rows])}

    def loader(self, split: str, order: torch.Tensor) -> DataLoader:
        # Whole batches go to the ranks in turn, as Accelerate shards them. Lightning would stride over examples.
        size, ranks = self.args.batch_size, self.trainer.world_size
        filling = -len(order) % (size * ranks) if ranks > 1 else 0
        own = order[torch.arange(len(order) + filling) % len(order)].split(size)[self.trainer.global_rank :: ranks]
        batches, private = (
            [batch.tolist() for batch in own],
            torch.Generator(),
        )  # Or iter() draws from dropout's stream.
        return DataLoader(self.pairs[split], batch_sampler=batches, collate_fn=self.collate, generator=private)

    def train_dataloader(self) -> DataLoader:
        generator = torch.Generator().manual_seed(self.args.seed + self.trainer.current_epoch)
        return self.loader("train", torch.randperm(len(self.pairs["train"]), generator=generator))

    def val_dataloader(self) -> DataLoader:
        return self.loader("validation", torch.arange(len(self.pairs["validation"])))


class Paraphrases(L.LightningModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args = args
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2).train()
        for parameter in self.parameters():  # Memory-mapped weights are misaligned, which changes last bits.
            parameter.data = parameter.data.clone()
        self.metrics = MetricCollection(
            {"accuracy": BinaryAccuracy(ignore_index=-1), "f1": BinaryF1Score(ignore_index=-1)}
        )

    def on_train_start(self) -> None:
        torch.manual_seed(self.args.seed + self.global_rank)  # Only now: setting up DDP seeds all ranks alike.

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        labels, first = batch["labels"], (batch_idx * self.trainer.world_size + self.global_rank) * self.args.batch_size
        filling = torch.arange(len(labels), device=self.device) + first >= len(self.trainer.val_dataloaders.dataset)
        self.metrics.update(self.model(**batch).logits.argmax(-1), labels.masked_fill(filling, -1))
        self.log_dict(self.metrics, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.args.learning_rate)
        updates = self.trainer.estimated_stepping_batches
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, self.args.warmup_steps, updates)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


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
    parser.add_argument("--out", default="mrpc-lightning")
    args = parser.parse_args()
    L.seed_everything(args.seed)
    module = Paraphrases(args)
    trainer = L.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=args.epochs,
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        default_root_dir=args.out,
    )
    trainer.fit(module, MrpcData(args))
    if trainer.is_global_zero:
        module.model.save_pretrained(f"{args.out}/model")
