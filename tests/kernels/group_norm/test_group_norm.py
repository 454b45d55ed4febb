import tracemalloc

import nbutils
import pytest
import torch
from nbutils.kernels import threads
from nbutils.kernels.group_norm import numba_backend
from torch.autograd import forward_ad
from torch.nn import functional as F

from tests.devices import GPUS
from tests.helpers import python
from tests.kernels.group_norm.checks import Checks, assert_right, both_layouts, in_float64, sample

X, WEIGHT, BIAS = sample((2, 6, 4, 5))


class TestReference(Checks):
    backend = "reference"

    def run(self, x, *arguments, **options):
        """On a GPU, where there is one."""
        moved = (given.to(*GPUS or ["cpu"]) if torch.is_tensor(given) else given for given in (x, *arguments))
        return super().run(*moved, **options).cpu()


class TestNumba(Checks):
    backend = "numba"


@pytest.fixture
def launches(monkeypatch):
    """The threads of each launch of the numba kernel."""
    seen = []

    def spy(*arguments):
        seen.append(arguments[-1])
        threads.run_job(*arguments)

    monkeypatch.setattr(numba_backend, "run_job", spy)
    return seen


@both_layouts
@pytest.mark.parametrize("openmp", [True, False])
def test_one_group_of_one_sample_uses_every_thread(openmp, last, launches, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    if not openmp:
        monkeypatch.setattr(threads, "openmp_parallel", lambda: None)
    x, weight, bias = sample((1, 7, 250, 251), last)
    assert_right(nbutils.group_norm(x, 1, weight, bias), in_float64(x, 1, weight, bias))
    assert launches == [5, 5]


def test_gradients_come_from_torch_or_are_refused(launches):
    x, weight = X.clone().requires_grad_(), torch.nn.Parameter(WEIGHT)
    results = nbutils.group_norm(x, 3, weight, activation="silu"), F.silu(F.group_norm(x, 3, weight))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, weight)) for y in results))
    for backend in ("numba", "opencl"):
        with pytest.raises(ValueError, match="gives no gradients"):
            nbutils.group_norm(X, 3, weight, backend=backend)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(nbutils.group_norm(forward_ad.make_dual(X, X), 3)).tangent is not None
    assert launches == []
    with torch.no_grad():
        nbutils.group_norm(x, 3, weight)
    assert launches == [1]


@both_layouts
def test_compiled_and_exported_graphs_keep_the_kernel(last, launches):
    class Norm(torch.nn.GroupNorm):
        def forward(self, x):
            return nbutils.group_norm(x, 3, self.weight, self.bias, activation="silu")

    x, norm = sample((2, 6, 4, 5), last)[0], Norm(3, 6)
    expected = F.silu(F.group_norm(x, 3))
    for graph in (
        torch.compile(norm, backend="aot_eager", fullgraph=True),
        torch.export.export(norm, (x,)).module(),
    ):
        launches.clear()
        torch.testing.assert_close(
            *(
                torch.autograd.grad(y.sum(), [*m.parameters()])
                for m, y in ((graph, graph(x)), (norm, norm(x)))
            )
        )
        assert not launches
        with torch.no_grad():
            torch.testing.assert_close(graph(x), expected)
        assert launches


@torch.no_grad()
def test_a_repeated_call_notices_each_change():
    usual = {"x": X, "num_groups": 3, "weight": WEIGHT, "bias": BIAS, "eps": 1e-5}
    others = {"x": X.transpose(2, 3), "num_groups": 2, "weight": WEIGHT.repeat_interleave(2)[::2], "eps": 1.0}
    for change in [{}, *({name: value} for name, value in others.items()), {"bias": BIAS.double()}] * 2:
        assert_right(nbutils.group_norm(**usual | change), in_float64(*(usual | change).values()))
    for change in ({"num_groups": 3.0}, {"bias": BIAS[:5]}, {"bias": BIAS.to("meta")}, {"activation": []}):
        with pytest.raises((ValueError, TypeError), match=r"num_groups must|bias|activation must"):
            nbutils.group_norm(**usual | change)


@pytest.mark.filterwarnings("ignore")
def test_traces_and_transforms_get_torchs_operations():
    def norm(x):
        return nbutils.group_norm(x, 3, WEIGHT, BIAS)

    graphs = []
    if torch.__version__ < "2.16":  # which has no torch.jit.trace
        graphs.append(torch.jit.trace(norm, X.flip(0)))
    for y in (*(graph(X) for graph in graphs), torch.vmap(norm)(X[None])[0], norm(X.double()).float()):
        assert_right(y, in_float64(X, 3, WEIGHT, BIAS))
    assert nbutils.group_norm(X.to("meta"), 3).is_meta


@pytest.mark.slow
@both_layouts
@pytest.mark.parametrize(("dtype", "side"), [(torch.float32, 512), (torch.bfloat16, 725)])
def test_a_large_result_is_the_only_large_allocation_and_is_reused_once_free(dtype, side, last):
    x, weight, bias = sample((1, 32, side, side), last, dtype=dtype)
    nbutils.group_norm(x[..., :2], 8)  # compiles, and lets go of any spare
    numba_backend.free_buffers.clear()
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        first = nbutils.group_norm(x, 8, weight, bias)
    peak = tracemalloc.get_traced_memory()[1] + sum(max(e.self_cpu_memory_usage, 0) for e in profile.events())
    tracemalloc.stop()
    assert x.nbytes < peak < 1.05 * x.nbytes

    expected, address, view = first.clone(), first.data_ptr(), first[0, 1:].detach()
    del first, profile
    other = nbutils.group_norm(x, 4)
    assert other.data_ptr() != address
    view.zero_()
    del view
    streamed = nbutils.group_norm(x, 8, weight, bias)
    assert streamed.data_ptr() == address and torch.equal(streamed, expected)
    assert_right(streamed, in_float64(x, 8, weight, bias))


@pytest.mark.slow
def test_compiles_once_and_needs_no_float16_instruction(tmp_path):
    code = """if True:
        import nbutils, torch
        from nbutils.kernels.floats import CARRIERS
        from nbutils.kernels.group_norm.numba_loops import normalize
        from nbutils.kernels.jit import c_function
        bias = torch.arange(2**16).short().view(torch.float16).float()
        bias = torch.cat([bias, bias * (1 + 2**-11), bias * 1.0003]).nan_to_num()
        y = nbutils.group_norm(torch.zeros(1, len(bias), 33, dtype=torch.float16), 1, None, bias)
        assert torch.equal(y, bias.half()[:, None].expand_as(y))
        assert nbutils.group_norm(torch.tensor([[1, torch.inf]]).half(), 1).isnan().all()
        print(c_function(normalize, CARRIERS["float16"]).cache_hits)
    """
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assert [python("-c", code, env=env).stdout.strip() for _ in range(2)] == ["0", "1"]


@pytest.mark.parametrize("shape", [(2, 16, 3, 4), (1, 21, 5), (2, 3), (1, 33, 2, 2, 2)])
def test_the_blocked_layout(shape):
    x = sample(shape)[0]
    blocked = nbutils.to_blocked(x)
    assert blocked.is_contiguous() and blocked.count_nonzero() == x.numel()
    assert all(torch.equal(blocked[:, c // 16, ..., c % 16], x[:, c]) for c in range(shape[1]))
    assert torch.equal(nbutils.from_blocked(blocked, shape[1]), x)
    with pytest.raises(ValueError, match="channels in blocks have shape"):
        nbutils.from_blocked(blocked, shape[1] + 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X.numpy()}, TypeError, "not ndarray"),
        ({"x": X.long()}, ValueError, "not torch.int64"),
        ({"x": X.flatten()}, ValueError, r"\[batch, channels, \.\.\.\]"),
        ({"x": X.to_sparse()}, ValueError, "dense"),
        ({"num_groups": 4}, ValueError, "divide the 6 channels"),
        ({"num_groups": 0}, ValueError, "but it is 0"),
        ({"num_groups": 3.0}, TypeError, "an integer"),
        ({"weight": WEIGHT[:3]}, ValueError, r"weight must have shape \[6\]"),
        ({"bias": BIAS.to("meta")}, ValueError, "bias is on meta, but x is on cpu"),
        ({"eps": -1}, ValueError, "eps"),
        ({"activation": "relu"}, ValueError, "'silu' or None"),
        ({"backend": "cuda"}, ValueError, "'reference', 'numba', 'opencl' or None"),
        ({"x": X.to("meta"), "backend": "numba"}, ValueError, "needs a CPU tensor"),
        ({"x": X.double(), "backend": "opencl"}, ValueError, "not torch.float64"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        nbutils.group_norm(**{"x": X, "num_groups": 3} | change)


def test_a_missing_device_or_library_is_named(tmp_path):
    code = """if True:
        import sys, nbutils, torch
        sys.modules["numba"] = None
        for backend in (None, "numba", "opencl"):
            try:
                print(nbutils.group_norm(torch.ones(1, 2), 1, backend=backend).tolist())
            except (ImportError, RuntimeError) as error:
                print(error)
    """
    chosen, numba, opencl = python("-c", code, env={"OCL_ICD_VENDORS": str(tmp_path)}).stdout.splitlines()
    assert chosen == "[[0.0, 0.0]]" and '".[group-norm]"' in numba and "no OpenCL device" in opencl
