import json
import math

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils import compare_to_cpu, find_overflow, repair_overflow
from nbutils.__main__ import main
from nbutils.float16.openvino.runtime_info import SCALE_FACTOR_KEY

from tests.helpers import (
    X,
    convolution_stack,
    flan_t5,
    healthy_mini,
    on_cpu_in_float32,
    overflowing_model,
    picture_like,
    rms_norm,
)


def error_on_gpu(model, inputs, factor=None):
    settings = {"ACTIVATIONS_SCALE_FACTOR": str(factor)} if factor else {}
    report = compare_to_cpu(model, inputs, "GPU", {"GPU": settings})
    assert report.devices == ["GPU.0"]
    return report.relative_error


def test_the_repaired_mini_is_as_good_as_a_healthy_one(mini):
    def quality(sana):
        reference = on_cpu_in_float32(sana).generate("a purple cross", seed=5)
        nbutils.configure_pipeline(sana.pipeline, "AUTO", {})
        picture = sana.generate("a purple cross", seed=5, allow_nan=True)
        assert sana.devices["transformer"] == sana.devices["vae_decoder"] == ["GPU.0"]
        return nbutils.psnr(picture, reference)

    with pytest.warns(nbutils.OverflowWarning, match="transformer returned NaN"):
        broken = quality(mini)
    with nbutils.record_inputs(on_cpu_in_float32(mini).pipeline) as recorded:
        mini.generate("a red triangle")
    assert mini.repair(recorded) == {}
    repaired, healthy = quality(mini), quality(nbutils.Sana(healthy_mini()))
    print(f"mini Sana: unrepaired {broken:.1f} dB, repaired {repaired:.1f} dB, healthy {healthy:.1f} dB")
    assert broken < 15
    assert repaired > healthy - 3 > 45


def test_flan_t5_is_as_good_as_with_the_best_factor():
    encoder, scanned = flan_t5("encoder", "Translate to German: The weather is lovely today.")
    unseen = flan_t5("encoder", "Which river flows through Paris, and where does it end?")[1]
    del encoder.get_rt_info()[SCALE_FACTOR_KEY[0]]
    encoder.reshape({name: [1, 32] for name in scanned})
    smallest = find_overflow(encoder, scanned).scale_factor
    by_factor = {factor: error_on_gpu(encoder, unseen, factor) for factor in (smallest, 8 * smallest)}
    repaired = error_on_gpu(repair_overflow(encoder, scanned), unseen)
    print(f"flan-t5: by factor {by_factor}, repaired {repaired}")
    assert error_on_gpu(encoder, unseen) == math.inf
    assert by_factor[smallest] < 0.01
    assert repaired <= 1.5 * min(by_factor.values())


def test_a_convolution_stack_is_as_good_as_its_healthy_twin(tmp_path):
    model, unseen = convolution_stack(gain=2**16), picture_like(1)
    ov.save_model(repair_overflow(model, picture_like(0)), tmp_path / "repaired.xml", compress_to_fp16=False)
    healthy, repaired = (
        error_on_gpu(convolution_stack(gain=1), unseen),
        error_on_gpu(tmp_path / "repaired.xml", unseen),
    )
    print(f"convolutions: healthy {healthy}, repaired {repaired}")
    assert error_on_gpu(model, unseen) > 0.5
    assert repaired <= 2 * healthy < 0.02


@pytest.mark.parametrize("norm", [rms_norm, lambda x: ops.mvn(x, np.array([-1]), True, 1e-5, "inside_sqrt")])
def test_a_row_of_zeros_survives_a_repaired_norm(norm):
    rng, x = np.random.default_rng(0), ops.parameter([1, 4, 64], np.float32, name="x")
    normed = norm(ops.matmul(x, np.float32(rng.normal(0, 3000, (64, 64))), False, False))
    model = ov.Model([ops.multiply(normed, np.float32(rng.normal(size=(1, 1, 64))))], [x])
    inputs = {"x": rng.normal(0, 100, (1, 4, 64)) * np.array([1, 1, 1, 0])[:, None]}
    assert error_on_gpu(repair_overflow(model, inputs), inputs) < 0.005


def check_on_gpu(model, inputs, folder, capsys, *more):
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    np.savez(folder / "inputs.npz", **inputs)
    arguments = [folder / "model.xml", "--inputs", folder / "inputs.npz", "--device", "AUTO", "--json", *more]
    return main(["check", *map(str, arguments)]), json.loads(capsys.readouterr().out)


def test_check_proves_its_repair_on_the_device(tmp_path, capsys):
    status, result = check_on_gpu(overflowing_model(), X, tmp_path, capsys, "--repair", tmp_path / "out.xml")
    assert (status, result["device"]) == (1, {"ok": False, "relative_error": None, "devices": ["GPU.0"]})
    assert result["repaired_on_device"]["ok"]


def test_check_tries_float32_when_the_scan_is_clean(tmp_path, capsys):
    x = ops.parameter([1, 8], np.float32, name="x")
    cancelling = ov.Model([ops.subtract(x, ops.floor(x))], [x])  # float16 has no fractions at 4,000
    status, result = check_on_gpu(cancelling, {"x": np.full((1, 8), 4000.5, np.float32)}, tmp_path, capsys)
    assert (status, result["scan"]["hot"], result["device"]["ok"]) == (1, [], False)
    assert result["device_in_float32"]["ok"]
    assert "the cause is precision" in result["diagnosis"]
