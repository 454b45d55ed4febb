"""Finds a model's Swin layers, and gives each the patched forward pass."""

from typing import TypeVar

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.pytorch.swin.layer import Family, PatchedLayer, is_rewritten, patched_class
from nbutils.pytorch.swin.masks import MaskCache

Model = TypeVar("Model", bound=torch.nn.Module)

_FAMILIES = {
    "SwinLayer": Family(normalizes_first=True, shrinks_window=True),
    "DonutSwinLayer": Family(normalizes_first=True, shrinks_window=True),
    "MaskFormerSwinLayer": Family(normalizes_first=True, shrinks_window=False),
    "Swinv2Layer": Family(normalizes_first=False, shrinks_window=False),
    "Swin2SRLayer": Family(normalizes_first=False, shrinks_window=False),
}
_PARTS = {"layernorm_before", "attention", "drop_path", "layernorm_after"}
_REPLACED = ("forward", "get_attn_mask", "maybe_pad", "set_shift_and_window_size", "cyclic_shift")


def _library_class(module: torch.nn.Module) -> type | None:
    classes = type(module).__mro__
    return next(
        (c for c in classes if c.__name__ in _FAMILIES and c.__module__.startswith("transformers.")), None
    )


def _check(name: str, layer: torch.nn.Module, library_class: type) -> None:
    rewritten = is_rewritten(library_class)
    parts = _PARTS | ({"mlp", "dropout"} if rewritten else {"intermediate", "output"})
    if not parts <= set(layer._modules) or (rewritten and library_class.__name__ != "SwinLayer"):
        raise InputError(f"{name} has an unknown structure: the patch supports transformers 5.5 to 5.27")
    for method in _REPLACED:
        own, stock = (getattr(owner, method, None) for owner in (type(layer), library_class))
        if method in vars(layer) or own is not stock:
            raise InputError(
                f"{name} has its own {method}, which the patch would bypass: "
                "patch the model before anything wraps or overrides it"
            )


def _undo_state_bug(model: torch.nn.Module, layers: set[torch.nn.Module]) -> None:
    """In transformers, a small feature map permanently changes each block's window size and shift."""
    for layer in layers:
        bias = next(part for part in layer.attention.modules() if hasattr(part, "relative_position_index"))
        layer.window_size, layer.shift_size = bias.window_size[0], int(layer.shift_size)
    for stage in model.modules():
        blocks = getattr(stage, "blocks", None)
        if not isinstance(blocks, torch.nn.ModuleList) or not layers.issuperset(blocks):
            continue
        is_complete = len(blocks) in getattr(getattr(stage, "config", None), "depths", ())  # and not pruned
        if is_complete and not any(block.shift_size for block in blocks):
            for block in blocks[1::2]:
                block.shift_size = block.window_size // 2


def patch_swin(model: Model) -> Model:
    """Makes the Swin layers of `model` build their masks on the device, once per size. Returns `model`."""
    if not isinstance(model, torch.nn.Module):
        raise InputTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    found = {name or "the layer": (m, c) for name, m in model.named_modules() if (c := _library_class(m))}
    if not found:
        families = ", ".join(name.removesuffix("Layer") for name in _FAMILIES)
        raise InputError(f"{type(model).__name__} has no Swin layers; the patch covers {families}")
    families_by_layer = {}
    for name, (layer, library_class) in found.items():
        if not isinstance(layer, PatchedLayer):
            _check(name, layer, library_class)
            families_by_layer[layer] = _FAMILIES[library_class.__name__]
    _undo_state_bug(model, {layer for layer, family in families_by_layer.items() if family.shrinks_window})
    cache = MaskCache()
    for layer, family in families_by_layer.items():
        layer.mask_cache = cache
        layer.__class__ = patched_class(layer.__class__, family)
    return model
