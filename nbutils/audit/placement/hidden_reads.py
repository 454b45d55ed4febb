"""The operations that read a value back inside torch's C++, where no mode sees it.

benchmarks/hidden_syncs.py finds them with torch's profiler, over torch's own sample inputs.
The conditions are those of CUDA's kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from nbutils.audit.placement.stand_in import on_device
from nbutils.torch_internals import schema

Condition = Callable[[dict[str, Any]], Any]  # of the arguments, by name


def _any_on_device(*names: str) -> Condition:
    return lambda given: any(on_device(given.get(name)) for name in names)


def _sorts(given: dict[str, Any]) -> bool:
    """Torch's rule for when `isin` calls `unique`."""
    elements, tests = given.get("elements", 0), given.get("test_elements", 0)
    if not (on_device(elements) and on_device(tests)) or given.get("assume_unique"):
        return False
    return tests.numel() >= int(10 * elements.numel() ** 0.145)


def _has_no_range(given: dict[str, Any]) -> bool:
    return on_device(given["self"]) and given.get("min", 0) == given.get("max", 0)


def _checks_lengths(given: dict[str, Any]) -> bool:
    return on_device(given.get("lengths")) and not given.get("unsafe")


def _has_gradient(given: dict[str, Any]) -> bool:
    """Under a dispatch mode, torch computes it in another way, so the backward pass shows nothing."""
    return on_device(given["self"]) and given["self"].requires_grad and torch.is_grad_enabled()


def _lacks_kernel(given: dict[str, Any]) -> bool:
    return on_device(given.get("offs")) and given["self"].dtype != torch.bfloat16


def _first_argument(holds: Callable[[torch.Tensor], bool] = lambda tensor: True) -> Condition:
    return lambda given: on_device(first := next(iter(given.values()))) and first.numel() and holds(first)


_DECOMPOSITIONS = (
    *("linalg_svd", "linalg_eigh", "linalg_eig", "linalg_eigvals", "linalg_pinv", "linalg_lstsq"),
    *("linalg_matrix_exp", "linalg_matrix_sqrth", "linalg_polar", "linalg_ldl_solve"),
    *("linalg_ldl_factor_ex", "cholesky"),
)
_FAKE_QUANTIZERS = (
    *("fake_quantize_per_channel_affine_cachemask", "fused_moving_avg_obs_fq_helper"),
    *("fake_quantize_learnable_per_tensor_affine", "fake_quantize_learnable_per_channel_affine"),
)
_CTC = ("ctc_loss", "ctc_loss_backward", "cudnn_ctc_loss")
_CALL_LESS = "Torch waits inside this operation: call it less often, or once for a whole batch"
_AS_NUMBER = "Torch reads this tensor back: pass a Python number, or use arithmetic or torch.where"

# By name without outer underscores: when it reads, and the cure.
HIDDEN_READS: dict[str, tuple[Condition, str]] = {
    "normal": (_any_on_device("std"), "Torch checks the sign of std: use mean + std * torch.randn_like(std)"),
    **dict.fromkeys(("masked_fill", "index_fill"), (_any_on_device("value"), _AS_NUMBER)),
    **dict.fromkeys(("linspace", "logspace"), (_any_on_device("start", "end"), _AS_NUMBER)),
    "randint_like": (_any_on_device("high"), _AS_NUMBER),
    "histc": (_has_no_range, "Pass min= and max="),
    "searchsorted": (_any_on_device("sorter"), "Sort the sequence, and leave out sorter="),
    "segment_reduce": (_checks_lengths, "Pass unsafe=True"),
    "isin": (_sorts, "Compare with == and any, or pass assume_unique=True if both are unique"),
    **dict.fromkeys(("prod", "cumprod"), (_has_gradient, "Its gradient looks for zeros: add logarithms")),
    "mode": (_first_argument(lambda values: max(values.shape, default=1) > 2048), _CALL_LESS),
    **dict.fromkeys(
        ("cholesky_inverse", "cholesky_solve"), (_first_argument(lambda batch: batch.dim() > 2), _CALL_LESS)
    ),
    **dict.fromkeys(
        ("linalg_lu", "linalg_lu_factor_ex"),
        (_first_argument(lambda a: a.shape[-1] != a.shape[-2]), _CALL_LESS),
    ),
    "masked_scatter_backward": (
        _first_argument(),
        "Use index_copy with positions that are known, or torch.where",
    ),
    "grouped_mm": (_lacks_kernel, "Only bfloat16 has a kernel that does not read the offsets back"),
    **dict.fromkeys((*_DECOMPOSITIONS, *_FAKE_QUANTIZERS, *_CTC), (_first_argument(), _CALL_LESS)),
}


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__.strip("_")


def reads_inside(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if (rule := HIDDEN_READS.get(name_of(op))) is None:
        return False
    names = (formal.name for formal in schema(op).arguments)
    return bool(rule[0](dict(zip(names, args, strict=False)) | kwargs))
