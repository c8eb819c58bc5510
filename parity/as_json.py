"""Strict JSON, which has no NaN or infinity: those become strings."""

import json
import math
from typing import Any


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(_finite(value), indent=2, allow_nan=False)
