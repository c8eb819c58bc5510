"""Takes a user's workload through one update and one evaluation, so that a mistake is told with its line."""

import inspect
import json
import signal
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parity.errors import UsageError
from parity.launch.process import die_with_parent
from parity.storage import file_digest, text_digest
from parity.workloads.interface import SMALL_MODEL_BYTES, Prepared, Recipe
from parity.workloads.options import flag, instantiate
from parity.workloads.registry import user_code
from parity.workloads.run_contract import AUTOCAST_DTYPES, Examples, build_model, load_examples, on_device

_SAMPLE = 32
_RESERVED = {"examples", "train_loss", "update", "epoch", "seconds", "predictions"}


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise UsageError(f"{problem}.")


def _shown(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__


def _contents(value: Any) -> Iterator[Any]:
    if torch.is_tensor(value):
        dense = value.detach().cpu().to_dense().flatten().clone()
        yield text_digest(value.shape, dense.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray):
        yield value.tolist()
    elif isinstance(value, str | bytes | int | float):
        yield value
    elif isinstance(value, Mapping | tuple | list) or hasattr(value, "__dataclass_fields__"):
        parts = value if isinstance(value, Mapping | tuple | list) else vars(value)
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _contents(part)


def _spread(examples: Examples, count: int = _SAMPLE) -> list[int]:
    return list(range(0, len(examples), max(1, len(examples) // count)))[:count]


def _numbers(*holders: dict[str, Any]) -> set[tuple[str, str]]:
    return {(key, repr(value)) for each in holders for key, value in each.items() if isinstance(value, int | float)}


class Trial:
    def __init__(self, reference: str, recipe: Recipe) -> None:
        self.reference, self.recipe, self.workload = reference, recipe, instantiate(reference, recipe)
        self.device, dtype = torch.device(recipe.accelerator), AUTOCAST_DTYPES.get(recipe.precision)
        self.autocast = torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def batches(self, examples: Examples, indices: list[int]) -> Iterator[tuple[int, Any]]:
        for start in range(0, len(indices), self.recipe.batch_size):
            with user_code(self.reference, "examples"):
                drawn = examples.__getitems__(indices[start : start + self.recipe.batch_size])
            with user_code(self.reference, "collate"):
                batch = on_device(examples.collate(drawn), self.device)
            yield len(drawn), batch

    def digest(self, examples: Examples) -> str:
        digests = {
            text_digest(len(examples), *_contents(list(self.batches(examples, _spread(examples))))) for _ in range(2)
        }
        with user_code(self.reference, "examples"):
            _require(
                len(digests) == 1,
                "the same examples differ when they are read again, so no run could be repeated or resumed. "
                "Draw from the global streams of torch, NumPy or Python, which are seeded for each example",
            )
        return digests.pop()

    def _settings(self, model: torch.nn.Module, **changes: Any) -> str:
        optimizer = instantiate(self.reference, replace(self.recipe, **changes)).build_optimizer(model)
        return repr((type(optimizer), [group | {"params": None} for group in optimizer.param_groups]))

    def train(self, model: torch.nn.Module, examples: Examples, named: list[str]) -> list[str]:
        """Returns the names of the numbers that training changes, and that no checkpoint holds."""
        _, batch = next(self.batches(examples, list(range(min(len(examples), self.recipe.batch_size)))))
        before = _numbers(vars(self.workload))
        with user_code(self.reference, "loss"):
            with self.autocast:
                loss = self.workload.loss(model, batch)
            _require(torch.is_tensor(loss) and not loss.dim(), f"loss must return a scalar tensor, not {_shown(loss)}")
            _require(loss.requires_grad, "the loss does not depend on any trained parameter")
            loss.backward()
        recipe = self.recipe
        others = {"optimizer": "adam" if recipe.optimizer == "adamw" else "adamw", "fused": not recipe.fused}
        with user_code(self.reference, "build_optimizer"):
            optimizer = self.workload.build_optimizer(model)
            _require(isinstance(optimizer, torch.optim.Optimizer), f"expected an optimizer, not {_shown(optimizer)}")
            for name, other in (others | {"learning_rate": 2 * (recipe.learning_rate or 1)}).items():
                ignored = name in named and self._settings(model) == self._settings(model, **{name: other})
                _require(not ignored, f"build_optimizer does not use self.recipe.{name}, so {flag(name)} has no effect")
            before |= _numbers(*optimizer.param_groups)
            optimizer.step()
        with user_code(self.reference, "decay"):
            float(self.workload.decay(0, 1))
        return sorted({name for name, _ in _numbers(vars(self.workload), *optimizer.param_groups) - before} - {"lr"})

    @torch.no_grad()
    def scores(self, model: torch.nn.Module, examples: Examples, indices: list[int]) -> dict[str, torch.Tensor]:
        parts: list[dict[str, torch.Tensor]] = []
        for size, batch in self.batches(examples, indices):
            with user_code(self.reference, "scores"), self.autocast:
                parts.append(scores := self.workload.scores(model, batch))
                _require(
                    isinstance(scores, dict) and scores, f"scores must return a dict of tensors, not {_shown(scores)}"
                )
                for name, values in scores.items():
                    _require(
                        torch.is_tensor(values) and values.shape[:1] == (size,),
                        f"{name} must have a row for each of the batch's {size} examples, and is {_shown(values)}",
                    )
                    _require(
                        values.shape[1:] == parts[0][name].shape[1:],
                        f"the rows of {name} must have one shape in all batches. Pad them, or sum them up",
                    )
        return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}

    def evaluate(self, model: torch.nn.Module, examples: Examples) -> None:
        model.eval()
        scores = self.scores(model, examples, _spread(examples, max(_SAMPLE, 2 * self.recipe.batch_size + 1)))
        try:
            self._metrics(scores)
        except UsageError:  # A sample may lack a class that a metric needs.
            self._metrics(self.scores(model, examples, list(range(len(examples)))))

    def _metrics(self, scores: dict[str, torch.Tensor]) -> None:
        with user_code(self.reference, "metrics"):
            metrics = self.workload.metrics(scores)
            _require(isinstance(metrics, dict), f"metrics must return a dict of numbers, not {_shown(metrics)}")
            for name, value in metrics.items():
                _require(isinstance(name, str) and name not in _RESERVED, f"a metric cannot be called {name!r}")
                _require(
                    np.ndim(value) == 0 and hasattr(value, "__float__"), f"{name} is {_shown(value)}, not a number"
                )
        with user_code(self.reference, "best"):
            _require(set(self.workload.best) <= metrics.keys(), f"best must list some of {', '.join(metrics)}")

    def run(self, named: list[str], scratch: Path) -> Prepared:
        with user_code(self.reference, "prepare"):
            instantiate(self.reference, self.recipe).prepare()  # Apart, as only one rank of each machine calls it.
        with user_code(self.reference, "examples"):
            train, validation = load_examples(self.workload)
            _require(len(train) and len(validation), "training and validation each need at least one example")
        with user_code(self.reference, "build_model"):
            model = build_model(self.workload).to(self.device)
        digest = self.digest(train)
        unsaved = self.train(model, train, named)
        self.evaluate(model, validation)
        count, size = sum(p.numel() for p in model.parameters()), sum(p.nbytes for p in model.parameters())
        if size < SMALL_MODEL_BYTES:
            with user_code(self.reference, "export"):
                self.workload.export(model, scratch)
        unsaved += [name for name, value in model.state_dict().items() if not torch.is_tensor(value)]
        file = Path(inspect.getfile(type(self.workload)))
        return Prepared(
            f"from {file.name}",
            f"{type(model).__name__}, {count:,} parameters",
            size < SMALL_MODEL_BYTES,
            len(train),
            len(validation),
            digest,
            [f"Checkpoints do not hold {', '.join(unsaved)}, so a resumed run would not be exact."] if unsaved else [],
            code=file_digest(file),
        )


if __name__ == "__main__":
    die_with_parent(signal.SIGKILL)
    path = Path(sys.argv[1])
    asked = json.loads(path.read_text())
    (folder := path.with_name("model")).mkdir()
    try:
        found = Trial(asked["reference"], Recipe.of(asked["recipe"])).run(asked["named"], folder)
        path.write_text(json.dumps({"prepared": asdict(found)}))
    except UsageError as error:
        path.write_text(json.dumps({"error": str(error)}))
    except KeyboardInterrupt:
        sys.exit(130)
