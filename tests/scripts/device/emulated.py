"""An accelerator for machines that have none. Importing this registers the device type "sim" with torch.

Its tensors are plain `torch.Tensor`s, and its kernels are the CPU's. In all else it is as strict as a GPU:

- an operator refuses tensors from two devices;
- it draws from a generator of its own;
- a copy to the host with `non_blocking` holds garbage until the host next waits;
- backward runs on autograd's thread for the device.

`STATE` has the switches, and `METER` counts what a profiler would.
"""

import contextlib
import functools
import os
import weakref
from dataclasses import dataclass, field

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "sim"
aten = torch.ops.aten


@dataclass
class State:
    float64: bool = True
    """Apple's GPUs have none."""
    atomics: bool = False
    """Sum scattered rows in a random order, unless torch's deterministic algorithms are on."""
    capturing: bool = False
    """As while a CUDA graph is captured: the host may not wait."""
    in_flight: list = field(default_factory=list)


@dataclass
class Meter:
    waits: int = 0
    bytes_to_host: int = 0
    memory: int = 0
    peak: int = 0
    states_set: int = 0
    """On CUDA, each of these would reseed cuDNN's dropout."""

    def allocated(self, size):
        self.memory += size
        self.peak = max(self.peak, self.memory)


STATE, METER = State(), Meter()


def wait():
    if STATE.capturing:
        raise RuntimeError("operation not permitted when stream is capturing")
    METER.waits += 1
    while STATE.in_flight:
        target, values = STATE.in_flight.pop(0)
        with torch.inference_mode():
            target.copy_(values)


class Backend:
    """`torch.sim`. As on CUDA, a generator's state is a seed and the count of draws since."""

    seed = int.from_bytes(os.urandom(4))
    draws = 0

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_device_name(self, device=None):
        return "Emulated accelerator"

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def is_current_stream_capturing(self):
        return STATE.capturing

    def synchronize(self, device=None):
        wait()

    def max_memory_allocated(self, device=None):
        return METER.peak

    def reset_peak_memory_stats(self, device=None):
        METER.peak = METER.memory

    def manual_seed_all(self, seed):
        self.seed, self.draws = seed % 2**63, 0
        METER.states_set += 1

    def get_rng_state(self, device=None):
        return torch.tensor([self.seed, self.draws], device="cpu").view(torch.uint8)

    def set_rng_state(self, state, device=None):
        self.seed, self.draws = state.view(torch.int64).tolist()
        METER.states_set += 1

    @contextlib.contextmanager
    def drawing(self):
        """The CPU's kernels know only the CPU's generator, which is lent to them."""
        hosts = torch.default_generator.get_state()
        torch.default_generator.manual_seed((self.seed * 1_000_003 + self.draws * 7919 + 1) % 2**32)
        self.draws += 1
        try:
            yield
        finally:
            torch.default_generator.set_state(hosts)


BACKEND = Backend()
_setup_privateuseone_for_python_backend(NAME, BACKEND)
DEVICE = torch.device(NAME, 0)
_HOST = DispatchKeySet(DispatchKey.CPU)


# Memory. Each of the device's storages lies over one of the host's, which it keeps alive.


def _is_here(value):
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _lay_over(tensor, twin):
    memory = twin.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.twin = memory
    METER.allocated(memory.nbytes())
    weakref.finalize(storage, METER.allocated, -memory.nbytes()).atexit = False
    geometry = twin.storage_offset(), twin.shape, twin.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_HOST, tensor, storage, *geometry)


def _from_twin(twin):
    if twin.dtype in (torch.float64, torch.complex128) and not STATE.float64:
        raise TypeError(f"the {NAME} device has no float64")
    return _lay_over(torch._C._acc.create_empty_tensor((0,), twin.dtype), twin)


def _twin(tensor):
    """A tensor of the host's that shares its memory."""
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if hasattr(storage := tensor.untyped_storage(), "twin"):
        twin.set_(storage.twin, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin


def _copy(source, target, non_blocking=False):
    values, place = (_twin(each) if _is_here(each) else each for each in (source, target))
    if not _is_here(target):
        METER.bytes_to_host += target.nbytes
    if _is_here(source) != _is_here(target) and not non_blocking:
        wait()
    if non_blocking and not _is_here(target):
        STATE.in_flight.append((place, values.clone()))
        place.fill_(77)
    else:
        place.copy_(values)
    return target


# Operators

_ANSWER_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
_TAKE_INDICES = {"index", "index_put_", "_index_put_impl_"}


def _each(change, value):
    """An operator's arguments or results, with `change` made to each that is no list."""
    return type(value)([_each(change, item) for item in value]) if isinstance(value, list | tuple) else change(value)


@functools.cache
def _describe(operator):
    """Its name, whether it draws, and the places at which it needs a number wrapped in a tensor."""
    name, declared = operator._schema.name.partition("::")[2], enumerate(operator._schema.arguments)
    # torch unwraps a number on its way here, and wraps it again only for some operators.
    wraps = torch._C._should_allow_numbers_as_tensors(name)
    places = [place for place, each in declared if str(each.type) == "Tensor" and not wraps]
    return name, torch.Tag.nondeterministic_seeded in operator.tags, places


def _check(name, args, kwargs):
    indices = args[1] if name in _TAKE_INDICES else ()

    def refuse_a_stray(value):
        strays = isinstance(value, torch.Tensor) and value.is_cpu and value.dim()
        if strays and not any(value is index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu")

    _each(refuse_a_stray, [*args, *kwargs.values()])
    if name in _ANSWER_THE_HOST or any(_is_here(index) and index.dtype is torch.bool for index in indices):
        wait()


def _in_any_order(name, args):
    """The arguments, with the rows that are to be added shuffled as a GPU's threads would."""
    if name not in ("embedding_dense_backward", "index_add") or torch.are_deterministic_algorithms_enabled():
        return args
    places, rows = (1, 0) if name == "embedding_dense_backward" else (2, 3)
    count, args = args[places].numel(), list(args)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(4))))
    args[rows] = args[rows].flatten(0, args[places].dim() - 1)[order]
    args[places] = args[places].flatten()[order]
    return args


def _launch(operator, *args, **kwargs):
    (name, random, wrapped), given = _describe(operator), {}
    _check(name, args, kwargs)

    def for_the_host(value):
        if not _is_here(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        twin = _twin(value)
        given[id(twin)] = value, twin, (twin.data_ptr(), twin.shape)
        return twin

    def for_the_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)][0] if id(value) in given else _from_twin(value)

    args, kwargs = _each(for_the_host, list(args)), {key: _each(for_the_host, each) for key, each in kwargs.items()}
    for place in wrapped:
        if place < len(args) and isinstance(args[place], int | float):
            args[place] = torch.tensor(args[place], device="cpu")
    with BACKEND.drawing() if random else contextlib.nullcontext(), torch._C._DisableAutocast():
        result = operator(*(_in_any_order(name, args) if STATE.atomics else args), **kwargs)
    for tensor, twin, before in given.values():
        if (twin.data_ptr(), twin.shape) != before:  # An `out` has been resized.
            _lay_over(tensor, twin)
    return _each(for_the_device, result)


def _below_modes(kernel, *first):
    """A script's torch function modes see a GPU's operator, and nothing of how it is carried out."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return kernel(*first, *args, **kwargs)

    return run


def _autocast(operator, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        eligible = [_is_here(each) and each.is_floating_point() and each.dtype is not torch.float64 for each in args]
        return operator(
            *(each.to(dtype) if cast else each for each, cast in zip(args, eligible, strict=True)), **kwargs
        )


def _whole_storage(tensor, storage):
    return tensor.set_(storage, 0, (storage.nbytes() // tensor.element_size(),), (1,))


_FALLBACKS, _KERNELS = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_FALLBACKS.fallback(_below_modes(_launch), "PrivateUse1")
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_KERNELS.impl("_copy_from", _below_modes(_copy), "PrivateUse1")
_KERNELS.impl("set_.source_Storage", _below_modes(_whole_storage), "PrivateUse1")
# These touch no values, so the CPU's kernels work on the device's own tensors.
for _operator in (
    *(getattr(aten, name).default for name in ("view", "as_strided", "_reshape_alias", "unfold")),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Storage_storage_offset),
):
    _KERNELS.impl(_operator, _below_modes(_operator.redispatch, _HOST), "PrivateUse1")
# torch would take these apart, or ask for a kernel by another name.
for _name in ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "index_add"):
    _KERNELS.impl(_name, _below_modes(_launch, getattr(aten, _name).default), "PrivateUse1")
for _name, _dtype in {"linear": None, "matmul": None, "conv2d": None, "cross_entropy_loss": torch.float32}.items():
    _KERNELS.impl(_name, _below_modes(_autocast, getattr(aten, _name).default, _dtype), "AutocastPrivateUse1")
