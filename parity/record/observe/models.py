"""What kind of thing a module is, and a call of it."""

from __future__ import annotations

from typing import Any

import torch

from ..digest.fields import leaves


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether a call of this module only passes through to the real model, or to a step that calls it."""
    name = type(module).__name__
    return isinstance(module, torch.nn.parallel.DistributedDataParallel) or name == "_FabricModule" or gathers(module)


def gathers(module: torch.nn.Module) -> bool:
    """Whether it is a FullyShardedDataParallel, inside whose call the model holds other tensors than its own."""
    return "_fsdp_wrapped_module" in module._modules


def is_redirected(module: torch.nn.Module) -> bool:
    """Under DDP, Lightning calls its module with `forward` swapped for the training or validation step."""
    return "forward" in vars(module) and hasattr(module, "training_step")


def has_no_data(arguments: Any) -> bool:
    """Whether a call only works out shapes, on the meta device or on fake tensors."""
    tensors = [tensor for _, tensor in leaves(arguments)]
    return bool(tensors) and all(tensor.is_meta or type(tensor).__name__ == "FakeTensor" for tensor in tensors)


def has_packed_weights(module: torch.nn.Module) -> bool:
    """Whether it has weights that are no parameters: quantised, or frozen into a TorchScript graph."""
    if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):  # Freezing removes the flag.
        return True
    if any(buffer.dim() > 1 and buffer.dtype in (torch.int8, torch.uint8) for buffer in module.buffers()):
        return True
    return any(hasattr(inner, "_packed_params") or hasattr(inner, "_all_weight_values") for inner in module.modules())
