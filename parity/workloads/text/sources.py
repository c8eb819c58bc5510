"""Fetches public data sets and models, once."""

import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parity.console import say
from parity.errors import Unavailable, UsageError
from parity.storage import cache_folder, cached, text_digest

CODEX = "https://raw.githubusercontent.com/tsafavi/codex/3132e426c2a6b643b70bad679905a3a6270be440"
_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
_ABOUT_THE_CACHE = ("LocalEntryNotFoundError", "OfflineModeIsEnabled")
_WAITS = (1, 4)


def _causes(error: BaseException) -> list[BaseException]:
    """The Hub's client wraps a refusal or a lost connection in an error about its cache."""
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _status(error: BaseException) -> int | None:
    codes = (getattr(getattr(each, "response", None), "status_code", None) for each in _causes(error))
    return next(filter(None, codes), None)


def _may_pass(error: BaseException) -> bool:
    """Whether another try is worth the wait, which it is not where there is no network."""
    stalled = any(re.search("ReadTimeout|ReadError|Protocol|Chunked", type(each).__name__) for each in _causes(error))
    return stalled or _status(error) in (429, 500, 502, 503, 504)


def _reason(error: BaseException) -> str:
    causes = _causes(error)
    if status := _status(error):
        return f"the Hub answered {status}" + (", which asks for fewer requests: log in, or wait" * (status == 429))
    cause = next((each for each in causes if type(each).__name__ not in _ABOUT_THE_CACHE), None)
    if cause is None:
        return "the Hub is switched off by HF_HUB_OFFLINE, and it is not cached"
    return (str(cause).strip().splitlines() or [type(cause).__name__])[0][:160].rstrip(".")


def _download(name: str, **settings: Any) -> str:
    from huggingface_hub import snapshot_download

    for seconds in _WAITS:
        try:
            return str(snapshot_download(name, **settings))
        except Exception as error:
            if not _may_pass(error):
                raise
            say(f"Fetching {name}: {_reason(error)}. Trying again in {seconds} s.")
            time.sleep(seconds)
    return str(snapshot_download(name, **settings))


def _from_hub(name: str, kind: str, attempts: list[list[str]], whole: Callable[[Path], bool]) -> Path:
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    reason = "it lacks the expected files"
    for local, patterns in [(local, patterns) for local in (True, False) for patterns in attempts]:
        if not local and patterns is attempts[0]:
            say(f"Fetching {name}")
        try:
            found = _download(
                name, repo_type=kind, allow_patterns=patterns, ignore_patterns=["onnx/*"], local_files_only=local
            )
        except Exception as error:  # The Hub's errors have no common base across its releases.
            if local:
                continue
            reason = _reason(error)
            break
        if whole(Path(found)):
            return Path(found)
    raise Unavailable(f"cannot fetch the {'data set' if kind == 'dataset' else kind} {name}: {reason}")


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _DESCRIPTIONS for path in folder.glob(pattern) if path.is_file())


def fetch_model(name: str, weights: bool) -> Path:
    """A local folder with the model's configuration and tokenizer, and its weights if they are wanted."""

    def whole(folder: Path) -> bool:
        vocabulary = any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))
        return (folder / "config.json").is_file() and vocabulary and (not weights or bool(weight_files(folder)))

    if os.path.isdir(name):
        if not whole(Path(name)):
            raise UsageError(
                f"--model {name} must hold config.json, a tokenizer and weights, as save_pretrained writes."
            )
        return Path(name)
    if os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"--model {name} is not a folder. For a checkpoint, use --load-checkpoint.")
    formats = [["model*.safetensors"], ["pytorch_model*.bin"]] if weights else [[]]
    return _from_hub(name, "model", [_DESCRIPTIONS + patterns for patterns in formats], whole)


def fetch_table(name: str, prefix: str, splits: tuple[str, ...]) -> tuple[Path, str]:
    """The folder with a data set of the Hub's, and what to call it."""

    def whole(folder: Path) -> bool:
        return all(any((folder / prefix).rglob(f"{split}*.parquet")) for split in splits)

    return _from_hub(name, "dataset", [[f"{prefix}*.parquet"]], whole), f"{name} from the Hub"


def fetch_codex(dataset: str) -> Path:
    import http.client
    import urllib.request

    import httpx2

    if dataset not in ("codex-s", "codex-m", "codex-l"):
        raise UsageError(f"--dataset must be codex-s, codex-m, codex-l or a folder under data/, not {dataset!r}.")
    base = os.environ.get("PARITY_CODEX_URL", CODEX).rstrip("/")
    names = [f"triples/{dataset}/{split}.txt" for split in ("train", "valid", "test")]
    names += [f"{kind}/en/{kind}.json" for kind in ("entities", "relations")]
    folder = cache_folder("downloads") / f"{dataset}-{text_digest(base)[:8]}"
    with cached(folder) as scratch:
        for name in names if scratch else []:
            assert scratch is not None
            try:
                with urllib.request.urlopen(
                    f"{base}/data/{name}", timeout=30, context=httpx2.create_ssl_context()
                ) as response:
                    say(f"Fetching {name}")
                    with (scratch / Path(name).name).open("wb") as file:
                        shutil.copyfileobj(response, file)
                    if getattr(response, "length", None):
                        raise OSError("the download was cut short")
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise Unavailable(f"cannot fetch the data set {dataset}: {_reason(error)}") from None
    return folder
