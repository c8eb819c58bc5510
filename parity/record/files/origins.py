"""Who is writing a file, told from the stack."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

CACHE, DOWNLOAD, LOG, OWN = "cache", "download", "log", "own"
# These caches are keyed by all that they depend on, so they are never stale, and nobody's work.
_CACHES = (
    "_frozen_importlib_external", "importlib._bootstrap_external", "torch._inductor", "torch._dynamo",
    "torch.utils.cpp_extension", "triton", "numba", "matplotlib.font_manager", "filelock", "IPython.core.history",
    "multiprocessing.shared_memory", "transformers.dynamic_module_utils",
)  # fmt: skip
_DOWNLOADS = (
    "huggingface_hub.file_download", "huggingface_hub._snapshot_download", "datasets.builder", "datasets.download",
    "datasets.utils.file_utils", "torch.hub", "torchvision.datasets", "torchaudio.datasets", "sklearn.datasets",
    "urllib.request", "pooch", "gdown", "kagglehub", "nltk.downloader", "tiktoken.load", "s3transfer",
)  # fmt: skip
_TRACKERS = ("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "clearml", "neptune", "aim", "logging")
_CLIENTS = ("socket", "http", "urllib", "urllib3", "requests", "httpx", "httpcore", "contextlib")
_KINDS = {CACHE: _CACHES, DOWNLOAD: _DOWNLOADS, LOG: _TRACKERS}


def _kind(module: str, function: str) -> str | None:
    if module in ("tarfile", "zipfile") and "extract" in function:
        return DOWNLOAD
    for kind, names in _KINDS.items():
        if any(module == name or module.startswith(f"{name}.") for name in names):
            return kind
    return None


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("_parity.", "parity.record.")):
            yield frame
        frame = frame.f_back


def _is_the_users(frame: Any) -> bool:
    file = frame.f_code.co_filename
    return not (
        file.startswith("<frozen") or any(part in file for part in ("-packages", "/lib/python", "/environments/"))
    )


def writer() -> str:
    """The search ends at the user's own code: what that does is its own, whichever library has called it."""
    for frame in _callers():
        if kind := _kind(str(frame.f_globals.get("__name__")), frame.f_code.co_name):
            return kind
        if _is_the_users(frame):
            break
    return OWN


def requested_by_the_user() -> bool:
    """Whether this network request is the script's own, and not one that a library makes for itself."""
    outside = (frame for frame in _callers() if str(frame.f_globals.get("__name__")).partition(".")[0] not in _CLIENTS)
    return any(map(_is_the_users, islice(outside, 1)))
