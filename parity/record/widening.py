"""Runs torch code, unedited, with every float in float64, so that rounding no longer hides a fault."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from . import context
from .torch_guard import compiling

_WIDER = dict.fromkeys((torch.float32, torch.bfloat16, torch.float16), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_CASTS = ("float", "half", "bfloat16")
_OF_BITS = ("view", "frombuffer", "from_file", "set_")
"""Their dtype says how to read memory, and must stay."""
_FILLS = (
    *("uniform_", "normal_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_", "random_"),
    "kaiming_uniform_",
)
_DRAWS = ("rand", "randn", "rand_like", "randn_like")
_DRAWS_BY_TENSORS = ("normal", "bernoulli", "multinomial", "poisson")
_MOST_ROUNDED = 2048
_FINFO = torch.finfo
_LIMITS = {
    dtype: {name: getattr(_FINFO(dtype), name) for name in dir(_FINFO) if not name.startswith("_")}
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex) and "x2" not in str(dtype)
}
"""As plain objects, since the compiler knows torch.finfo only under its own name."""


class _Finfo:
    """Or an epsilon that follows a tensor's dtype would part from one that is written out. torch needs a class here."""

    def __init__(self, type: torch.dtype = torch.float32) -> None:
        limits = _LIMITS[torch.float32 if type is torch.float64 else type]
        for name in limits:
            setattr(self, name, limits[name])
        self.bits = _LIMITS[type]["bits"]  # torch sizes its storages by this.


def _was_rounded(number: float) -> bool:
    """As 0.79788456 was, and a float32 that has been through Python. 1e-6 is exact, and math.pi has all its digits."""
    digits = len(repr(abs(number)).partition("e")[0].replace(".", "").strip("0"))
    return digits > 6 and (digits < 14 or float(torch.tensor(number, dtype=torch.float32, device="cpu")) == number)


def _narrowed(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype is torch.float64 else value


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """torch's own has no float64."""
    if offs is None:
        return a @ b if bias is None else a @ b + bias
    if bias is not None or b.dim() != 3:
        raise NotImplementedError("this form of grouped_mm has no float64")
    *groups, rest = a.tensor_split(offs.tolist())
    return torch.cat([*map(torch.matmul, groups, b), rest.new_zeros(len(rest), b.shape[-1])])


class Widening(TorchFunctionMode):
    """A narrow tensor is widened in place when torch is first handed it, so that whoever holds it sees later writes."""

    def __init__(self, draws_in_float32: bool = True) -> None:
        """Draws in float32 are those of the real run. Those in float64 are the same on any CPU."""
        super().__init__()
        self.draws_in_float32 = draws_in_float32
        self.coarsest = 0.0
        """The machine epsilon of the narrowest type that the code has asked for."""
        self.rounded: dict[str, str] = {}
        """Values that were rounded before they came to torch, each by a fingerprint, with the line that used it."""
        self._numbers: set[float] = set()
        self._halves: dict[torch.dtype, bool] = {}
        """The 16-bit types that the code has asked for, and whether each has been taken."""

    def _asked_for(self, dtype: torch.dtype) -> None:
        self.coarsest = max(self.coarsest, _FINFO(dtype).eps)
        if dtype in (torch.bfloat16, torch.float16):
            self._halves.setdefault(dtype, False)

    def take_halves(self) -> list[str]:
        """The 16-bit types that the code has asked for since the last call, and never before."""
        new = sorted(str(dtype).removeprefix("torch.") for dtype, taken in self._halves.items() if not taken)
        self._halves = dict.fromkeys(self._halves, True)
        return new

    def _note_rounded(self, value: float) -> None:
        self.rounded.setdefault(f"{value:.12g}", context.where() or "")

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Call it only where this mode is off."""
        if tensor.dtype not in _WIDER:
            return tensor
        wide = tensor.to(_WIDER[tensor.dtype])
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return wide
        if len(self.rounded) < _MOST_ROUNDED and tensor.layout is torch.strided and not tensor.is_meta:
            self._note_rounded(float(torch.linalg.vector_norm(wide.detach())))
        if tensor.grad_fn is not None:
            return wide
        tensor.data = wide.detach()
        return tensor

    def _wide(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if kind is torch.dtype and value in _WIDER:
            self._asked_for(value)
            return _WIDER[value]
        if kind in (list, tuple) and value and isinstance(value[0], torch.Tensor):
            return kind(map(self._wide, value))
        new = (kind is float or kind.__name__ == "float32") and value not in self._numbers
        if new and len(self._numbers) < _MOST_ROUNDED:
            self._numbers.add(value)
            if _was_rounded(float(value)):
                self._note_rounded(value)
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if compiling():
            return _traced(function, name, args, kwargs)
        if name in _OF_BITS and (name != "view" or "dtype" in kwargs or type(args[-1]) is torch.dtype):
            return function(*args, **kwargs)
        args = [self._wide(each) for each in args]
        kwargs = {key: self._wide(each) for key, each in kwargs.items()}
        if name in _CASTS:
            self._asked_for(getattr(torch, name))
            return args[0].double()
        if name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype):  # As in torch.FloatTensor.
            return self.tensor(function(*args, **kwargs)) if "Float" not in str(args[1]) else _typed(*args[:2])
        if name in ("_grouped_mm", "grouped_mm"):
            return _grouped_mm(*args, **kwargs)
        if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:  # It would be float64's.
            kwargs["eps"] = _FINFO(torch.float32).eps
        if name == "scaled_dot_product_attention" and not args[0].is_cpu:  # The script may allow only flash kernels.
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                return function(*args, **kwargs)
        if name.startswith(("_amp_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
            return _with_float32_counters(function, name, args, kwargs)
        if self.draws_in_float32 and name in (*_FILLS, *_DRAWS, *_DRAWS_BY_TENSORS):
            return _drawn(function, name, args, kwargs)
        return function(*args, **kwargs)

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[Widening]:
        """Also as the default dtype and in backward. On leaving, torch's global state is as it was."""
        default, set_default = torch.get_default_dtype(), torch.set_default_dtype
        with contextlib.ExitStack() as stack:
            stack.callback(set_default, default)
            set_default(torch.float64)
            for owner, name, wrapper in self._wrappers():
                if (original := getattr(owner, name, None)) is not None:
                    stack.enter_context(mock.patch.object(owner, name, _round(original, wrapper)))
            stack.enter_context(mock.patch.object(torch, "finfo", _Finfo))
            yield stack.enter_context(self)

    def until_exit(self) -> None:
        self._context = self.everywhere()  # Kept, or the garbage collector would end it.
        self._context.__enter__()
        # If float64 does not fit in memory, Linux should end this process, and none of the user's.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")

    def _wrappers(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
            """A mode is off inside the call that it handles, and backward runs hooks and recomputation."""
            with self:
                return original(*args, **kwargs)

        def loading(original: Any, *args: Any, **kwargs: Any) -> Any:
            """A file's tensors are laid over its bytes, and in the old format before those are read."""
            with torch._C.DisableTorchFunction():
                return original(*args, **kwargs)

        def default_dtype(original: Any, dtype: torch.dtype) -> None:
            self._asked_for(dtype)

        def autocast(original: Any, region: Any) -> Any:
            """It leaves float64 alone."""
            if not compiling() and region._enabled:
                self._asked_for(region.fast_dtype)
            return original(region)

        return [
            (torch.autograd, "_engine_run_backward", backward),
            (torch, "load", loading),
            (torch._utils, "_rebuild_tensor", loading),
            (torch, "set_default_dtype", default_dtype),
            (torch.autocast, "__enter__", autocast),
        ]


def _round(original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return function


def _traced(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The compiler traces this, and can follow only so much."""
    if name in _CASTS:
        return args[0].double()
    if name not in _OF_BITS:
        args = [_WIDER.get(each, each) if isinstance(each, torch.dtype) else each for each in args]
        kwargs = {
            key: _WIDER.get(each, each) if isinstance(each, torch.dtype) else each for key, each in kwargs.items()
        }
    return function(*args, **kwargs)


def _typed(tensor: torch.Tensor, kind: Any) -> torch.Tensor:
    return tensor.to("cuda" if "cuda" in str(kind) else "cpu", torch.float64)


def _with_float32_counters(function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """These kernels read a loss scale, an overflow flag and the counts of steps as float32, whatever they are."""
    given = list(map(_narrowed, args))
    if name.startswith("_fused_ada"):
        given[-1] = list(map(_narrowed, args[-1]))
    result = function(*given, **{key: each if key == "lr" else _narrowed(each) for key, each in kwargs.items()})
    for wide, narrow in zip(args, given):
        if torch.is_tensor(wide):
            wide.copy_(narrow)
    return result


def _drawn(function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A float64 takes more of the random stream than a float32, and is another number."""
    if "out" in kwargs:
        return function(*args, **kwargs)
    narrow_args, narrow_kwargs = list(map(_narrowed, args)), {key: _narrowed(each) for key, each in kwargs.items()}
    if name in _FILLS:
        target = args[0] if args else kwargs["tensor"]
        with torch.no_grad():
            return target.copy_(function(*narrow_args, **narrow_kwargs))
    if name in _DRAWS or not any(map(torch.is_tensor, (*args, *kwargs.values()))):
        dtype = kwargs.get("dtype") or (args[0].dtype if args and torch.is_tensor(args[0]) else torch.float64)
        narrow_kwargs["dtype"] = torch.complex64 if dtype.is_complex else torch.float32
    drawn = function(*narrow_args, **narrow_kwargs)
    return drawn.detach().to(_WIDER.get(drawn.dtype, drawn.dtype)).requires_grad_(drawn.requires_grad and drawn.is_leaf)
