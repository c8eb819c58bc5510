"""A tiny GPT-2, through transformers' Trainer or by hand."""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

CHANGES = set(sys.argv[1:])
tokens = torch.randint(1, 50, (24, 9), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": row, "labels": row} for row in tokens]
torch.manual_seed(0)
no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, **no_dropout))


class InOrder(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(rows, 4))

    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


if "trainer" in CHANGES:
    arguments = TrainingArguments(
        tempfile.mkdtemp(dir="."),
        use_cpu=True,
        num_train_epochs=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        lr_scheduler_type="linear" if "default-schedule" in CHANGES else "constant",
        optim="adamw_torch",
        save_strategy="no",
        report_to=[],
    )
    trainer = InOrder(model, arguments, train_dataset=rows)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for number, batch in enumerate(torch.utils.data.DataLoader(rows, 4), 1):
        (model(**batch).loss / 2).backward()
        if number % 2 == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
