import nbutils
import numpy as np
import openvino as ov
import pytest
import torch

from tests.helpers import run_in_float32
from tests.pytorch.swin.models import FAMILIES, build, picture


class FirstOutput(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="OpenVINO needs torch.jit.trace, which 2.16 lacks"
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_exports_with_its_sizes_left_free(family):
    model = FirstOutput(nbutils.patch_swin(build(family, depths=[2] if family == "Swin2SR" else [2, 2])))
    model(picture(56))  # the export must not pick up the cached mask
    converted = ov.convert_model(model, example_input=picture(56))
    for x in (picture(56), picture(64, 88), picture(16, 40)):
        np.testing.assert_allclose(run_in_float32(converted, x.numpy()), model(x).detach(), atol=5e-3)
