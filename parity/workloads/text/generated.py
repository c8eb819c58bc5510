"""Small, learnable data sets for the offline preset. Their sizes divide evenly by no usual batch size or rank count."""

import random

from parity.workloads.text.corpus import Corpus, Example

_TRAIN, _VALIDATION = 403, 61
_FILLER = ["the", "a", "film", "story", "cast", "plot", "scene", "was", "seems", "quite", "and", "rather", "so"]
_CUES = {0: ["dull", "weak", "stale"], 1: ["fine", "warm", "sharp"]}
_VERBS = {0: ["denies", "disputes"], 1: ["repeats", "confirms"]}


def _sentence(rng: random.Random, cues: list[str]) -> str:
    words = rng.choices(_FILLER, k=rng.randint(1, 6)) + rng.choices(cues, k=2)
    rng.shuffle(words)
    return " ".join(words)


def _labelled(rng: random.Random, pairs: bool) -> Example:
    label = rng.randrange(2)
    if pairs:
        return {"text": _sentence(rng, _FILLER), "pair": _sentence(rng, _VERBS[label]), "label": label}
    return {"text": _sentence(rng, _CUES[label]), "label": label}


def graph(seed: int) -> Corpus:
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


def labelled(seed: int, pairs: bool) -> Corpus:
    rng = random.Random(seed)
    examples = [_labelled(rng, pairs) for _ in range(_TRAIN + _VALIDATION)]
    return Corpus(examples[:_TRAIN], examples[_TRAIN:])
