"""A tensor subclass that stays in its file, and is read again for each use."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from nbutils.checkpoint.lazy_tensors import LazyTensor
from nbutils.checkpoint.source import StoredLayer
from nbutils.checkpoint.weight import QuantizedWeight
from nbutils.errors import InputError
from nbutils.store.tensor_files import Tensor
from nbutils.torch_internals import make_wrapper_subclass, pytree, schema, without_subclass_torch_function

aten = torch.ops.aten
_CHUNK = 2**20  # weights: a product never holds a whole output head


class FileWeight(torch.Tensor):
    """Assigning to `stored` exchanges the weight, such as for its quantized version."""

    stored: StoredLayer | Tensor
    looked_up: dict[Any, torch.Tensor]  # an embedding's rows, as calibration runs each sample many times
    was_read = False
    changed: torch.Tensor | None = None  # only for a model that changes its weights as it runs, as RWKV does

    def __new__(cls, stored: StoredLayer | Tensor, dtype: torch.dtype, device: Any = "cpu") -> "FileWeight":
        weight = make_wrapper_subclass(cls, stored.shape, dtype=dtype, device=device)
        weight.stored, weight.looked_up = stored, {}
        return weight

    def __repr__(self, **_options: Any) -> str:
        return f"FileWeight({list(self.shape)})"

    def read(self, rows: Sequence[range] = ()) -> torch.Tensor:
        """All of it, or those rows."""
        if self.changed is not None:
            return self.changed[[row for part in rows for row in part]] if rows else self.changed
        stored, self.was_read = self.stored.rows(rows) if rows else self.stored, True
        weight = LazyTensor(stored).to(dtype=self.dtype).to(self.device)
        return weight.floats() if isinstance(weight, QuantizedWeight) else weight

    def chunks(self) -> Iterator[torch.Tensor]:
        """Its rows, a few at a time."""
        rows, step = range(len(self)), max(1, _CHUNK * len(self) // self.numel())
        yield from (self.read([rows[start : start + step]]) for start in rows[::step])

    def _linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.numel() <= _CHUNK:
            return F.linear(x, self.read(), bias)
        result, done = x.new_empty(*x.shape[:-1], len(self)), 0
        for chunk in self.chunks():
            rows = slice(done, done := done + len(chunk))
            result[..., rows] = F.linear(x, chunk, None if bias is None else bias[rows])
        return result

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        distinct, places = ids.unique(return_inverse=True)
        rows = distinct.tolist()
        if rows and not 0 <= rows[0] <= rows[-1] < len(self):
            raise InputError(f"ids from {rows[0]} to {rows[-1]} do not fit an embedding of {len(self)} rows")
        if (key := (self.stored, *rows)) not in self.looked_up:
            self.looked_up[key] = self.read([range(row, row + 1) for row in rows])
        return self.looked_up[key][places]

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_torch_function():
            if function is F.linear and not kwargs and isinstance(args[1], cls):
                return args[1]._linear(args[0], args[2] if args[2:] else None)
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls) and first.changed is None:
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if operator in (aten.detach.default, aten._to_copy.default) and dtype.is_floating_point:
                return cls(first.stored, dtype, device)
            if operator is aten.embedding.default:
                return first._look_up(args[1])
            if operator is aten.select.int and first.ndim == 3 and args[1] == 0 <= args[2] < len(first):
                return first.read([range(args[2], args[2] + 1)])[0]  # one expert
            if operator is aten.equal.default and isinstance(args[1], cls) and first.shape == args[1].shape:
                return all(map(torch.equal, first.chunks(), args[1].chunks()))  # asked of tied weights
            if schema(operator).is_mutable:
                first.changed = first.read()
        args, kwargs = pytree.tree_map_only(cls, cls.read, (args, kwargs))
        return operator(*args, **kwargs)
