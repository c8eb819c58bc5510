"""Trainer fine-tunes a pretrained model of 135M parameters in bf16, for 20 updates at a global batch of 4."""

import os

import torch
import transformers
from model import number

NAME, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
config = transformers.AutoConfig.from_pretrained(NAME)
config.rms_norm_eps *= number("epsilon", 1.0)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, config=config, dtype=torch.float32)
text = transformers.AutoTokenizer.from_pretrained(NAME)(torch.nn.Conv2d.__doc__ + torch.nn.LSTM.__doc__).input_ids
rows = torch.tensor(text[: 84 * LENGTH]).view(-1, LENGTH)
data = [{"input_ids": row, "labels": row} for row in rows]
arguments = transformers.TrainingArguments(
    "trained",
    use_cpu=True,
    bf16=True,
    num_train_epochs=1,
    per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
    per_device_eval_batch_size=2,
    save_strategy="no",
    report_to=[],
)
trainer = transformers.Trainer(model, arguments, train_dataset=data[:80], eval_dataset=data[80:])
trainer.train()
trainer.evaluate()
