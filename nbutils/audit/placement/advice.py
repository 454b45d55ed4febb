"""The usual fix for each kind of upload and sync."""

_FIXED_SHAPE = "Keep the shape fixed: multiply by the mask, or use torch.where"
_FIXED_SIZE = "Use scatter_add_ into a tensor of a fixed size"

_ANYWHERE = {
    "copy": "Compute it on the device, or upload it once and keep it, as register_buffer does",
    "index": "Use a slice, or keep the index on the device",
    "assignment": "Assign a tensor that is on the device, or use fill_",
    "linalg": "Use the function's _ex form, which does not check its result",
    "repeat_interleave": "Pass output_size=",
    **dict.fromkeys(("boolean indexing", "nonzero", "masked_select"), _FIXED_SHAPE),
    **dict.fromkeys(("bincount", "unique", "unique_dim"), _FIXED_SIZE),
    **dict.fromkeys(("unique_consecutive", "unique_dim_consecutive"), _FIXED_SIZE),
}
_DOWNLOADS = {
    "forward": "Return the tensor, and call .cpu() once, outside the model",
    "other": "Compute it on the device, and download it once, after the loop",
}
_READS = {
    "forward": "Replace the if by torch.where, or check the input before it goes to the device",
    "backward": "Keep what a hook or a checkpointed layer computes on the device",
    "optimizer": "Use one that reads nothing back, such as AdamW; with a GradScaler, pass fused=True",
    "other": "Keep tensor.detach() on the device, and read it after the loop, or every so many steps",
}
_LIBRARY_CHECK = "The library's own check: look for an option that skips it, or write that loop yourself"


def advice_for(operation: str, phase: str, *, is_own_line: bool) -> str:
    if operation in _ANYWHERE:
        return _ANYWHERE[operation]
    if operation == "download":
        return _DOWNLOADS.get(phase, _DOWNLOADS["other"])
    return _LIBRARY_CHECK if phase == "other" and not is_own_line else _READS[phase]
