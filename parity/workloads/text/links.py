"""What a model makes of each query in a batch: its answer, and the rank of the right one."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.nn.functional import cross_entropy
from transformers.modeling_outputs import BaseModelOutput

from parity.workloads.text.corpus import ANSWER_LIMIT
from parity.workloads.text.tokens import IGNORED, Batch, load_columns, pad

_LOGITS_AT_ONCE = 1 << 24


def _summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)


def filtered_rank(scores: torch.Tensor, answers: list[int]) -> float:
    """The place of `answers[0]` among all entities but the other true answers. A tie costs half a place."""
    rivals = torch.ones_like(scores, dtype=torch.bool)
    rivals[answers] = False
    own, others = scores[answers[0]], scores[rivals]
    return 1 + int((~(others <= own)).sum()) + int((others == own).sum()) / 2


class LinkScorer:
    """Greedy answers and, on request, the filtered rank of the right one."""

    def __init__(self, folder: Path, rank_entities: bool) -> None:
        self.graph = load_columns(folder, "graph") if rank_entities else None
        if self.graph:
            entities = self.graph["entities"]
            self.entities = pad((entities[index] for index in range(len(entities))), IGNORED)
            self.by_length = (self.entities != IGNORED).sum(1).argsort(stable=True)

    def __call__(self, model: Any, batch: Batch) -> Batch:
        prompts, labels = {name: batch[name] for name in ("input_ids", "attention_mask")}, batch["labels"]
        loss = _summed_loss(model(**prompts, labels=labels, use_cache=False).logits, labels)
        decoded = model.generate(**prompts, max_new_tokens=ANSWER_LIMIT, do_sample=False, num_beams=1)[:, 1:].tolist()
        end = model.config.eos_token_id
        guesses = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in decoded]
        answers = [[token for token in tokens if token != IGNORED] for tokens in labels.tolist()]
        scores = {
            "loss": loss,
            "tokens": (labels != IGNORED).sum(1),
            "hit": labels.new_tensor([guess == answer for guess, answer in zip(guesses, answers, strict=True)]),
            # One number for each answer, so that predictions gather like any other column.
            "prediction": labels.new_tensor(
                [xxhash.xxh3_64_intdigest(repr(guess).encode()) >> 12 for guess in guesses]
            ),
        }
        if self.graph:
            encoded = model.get_encoder()(**prompts).last_hidden_state
            ranks = [
                filtered_rank(self.log_probabilities(model, state, mask), self.graph["answers"][query].tolist())
                for state, mask, query in zip(encoded, batch["attention_mask"], batch["query"].tolist(), strict=True)
            ]
            scores["rank"] = torch.tensor(ranks, dtype=torch.float64, device=labels.device)
        return scores

    def log_probabilities(self, model: Any, state: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Each entity's summed token log-probability as the answer to one encoded prompt, end token included."""
        scores = torch.empty(len(self.entities))
        at_once = max(1, _LOGITS_AT_ONCE // (model.config.vocab_size * self.entities.shape[1]))
        for chunk in self.by_length.split(at_once):
            labels = self.entities[chunk]
            labels = labels[:, : int((labels[-1] != IGNORED).sum())].to(state.device)
            logits = model(
                encoder_outputs=BaseModelOutput(last_hidden_state=state.expand(len(chunk), -1, -1)),
                attention_mask=mask.expand(len(chunk), -1),
                decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels),
                use_cache=False,
            ).logits
            scores[chunk] = -_summed_loss(logits, labels).cpu()
        return scores
