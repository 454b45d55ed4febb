"""Remembers where each host tensor was made. The record is kept on the storage, so views share it."""

from dataclasses import dataclass, replace

import torch
from nbutils.audit.locations import Line, Locator
from nbutils.torch_internals import without_torch_function

_ATTRIBUTE = "nbutils_origin"


@dataclass(frozen=True)
class HostOrigin:
    """`is_generated` means from no data, as by `torch.randn`, and after the model's first call."""

    line: Line
    is_generated: bool = False
    is_batch: bool = False


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with without_torch_function():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def origin_of(tensor: torch.Tensor) -> HostOrigin | None:
    """None for a tensor that existed before the audit, or was computed only from such tensors."""
    return getattr(_storage(tensor), _ATTRIBUTE, None)


def set_origin(tensor: torch.Tensor, origin: HostOrigin) -> None:
    if (storage := _storage(tensor)) is not None:
        setattr(storage, _ATTRIBUTE, origin)


def derived_origin(operands: list[torch.Tensor], is_data: bool, locator: Locator) -> HostOrigin | None:
    """A result has the line of its operands, because that is where `device=` is missing."""
    if not operands:
        return HostOrigin(locator.user_line(), is_generated=bool(locator.calls) and not is_data)
    origins = [origin_of(tensor) for tensor in operands if tensor.dim() or len(operands) == 1]
    if not (known := [origin for origin in origins if origin]):
        return None
    is_generated = all(origin and origin.is_generated for origin in origins)
    is_batch = not locator.depth and any(origin.is_batch for origin in known)
    return replace(known[0], is_generated=is_generated, is_batch=is_batch)
