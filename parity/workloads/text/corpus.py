"""Examples as text, before they are tokenised, and the small, learnable ones of the offline preset."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Files = dict[str, list[Path]]
"""The files of a data set, by the part that they play."""

Example = dict[str, Any]

INPUT_LIMIT, ANSWER_LIMIT = 128, 32
_TRAIN, _VALIDATION = 403, 61
"""The sizes of generated data, which divide evenly by no usual batch size or rank count."""
_FILLER = ["the", "a", "film", "story", "cast", "plot", "scene", "was", "seems", "quite", "and", "rather", "so"]
_CUES = {0: ["dull", "weak", "stale"], 1: ["fine", "warm", "sharp"]}
_VERBS = {0: ["denies", "disputes"], 1: ["repeats", "confirms"]}


@dataclass
class Corpus:
    train: list[Example]
    validation: list[Example]
    notices: list[str] = field(default_factory=list)
    entities: list[str] = field(default_factory=list)
    """Of a graph: every entity's name."""
    answers: list[list[int]] = field(default_factory=list)
    """For each validation query, its own answer and then the other true ones, as places in `entities`."""


def hold_out(examples: list[Example], seed: int) -> Corpus:
    """Permute the examples, and hold out the first tenth, rounded up."""
    import torch

    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
    held = -(-len(examples) // 10)
    return Corpus([examples[i] for i in order[held:]], [examples[i] for i in order[:held]])


def _sentence(rng: random.Random, cues: list[str]) -> str:
    words = rng.choices(_FILLER, k=rng.randint(1, 6)) + rng.choices(cues, k=2)
    rng.shuffle(words)
    return " ".join(words)


def _labelled(rng: random.Random, pairs: bool) -> Example:
    label = rng.randrange(2)
    if pairs:
        return {"text": _sentence(rng, _FILLER), "pair": _sentence(rng, _VERBS[label]), "label": label}
    return {"text": _sentence(rng, _CUES[label]), "label": label}


def generated_graph(seed: int) -> Corpus:
    """Whether a person is a junior decides the town, the trade and the language."""
    rng = random.Random(seed)
    facts = {"lives in": "town", "works as": "trade", "speaks": "tongue"}
    triples = [
        (f"person{number} junior" if junior else f"person{number}", relation, f"{kind}{junior}")
        for number, junior in enumerate([0] * 60 + [1] * 18)
        for relation, kind in facts.items()
    ]
    rng.shuffle(triples)
    queries = [
        query
        for head, relation, tail in triples
        for query in ((f"predict tail: {head} | {relation} |", tail), (f"predict head: {tail} | {relation} |", head))
    ]
    entities = sorted({answer for _, answer in queries})
    examples = [{"text": prompt, "answer": answer} for prompt, answer in queries]
    answers = [
        [
            entities.index(answer),
            *(entities.index(other) for asked, other in queries if asked == prompt and other != answer),
        ]
        for prompt, answer in queries[-_VALIDATION:]
    ]
    return Corpus(examples[:_TRAIN], examples[-_VALIDATION:], entities=entities, answers=answers)


def generated_texts(seed: int, pairs: bool) -> Corpus:
    """Cue words decide the label."""
    rng = random.Random(seed)
    examples = [_labelled(rng, pairs) for _ in range(_TRAIN + _VALIDATION)]
    return Corpus(examples[:_TRAIN], examples[_TRAIN:])
