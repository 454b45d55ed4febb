import io

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils.store.cache import compiled_dir
from PIL import Image

from tests.helpers import on_cpu_in_float32, overflowing_model

pytestmark = pytest.mark.filterwarnings("ignore::nbutils.OverflowWarning")

PROMPT = "a red triangle"
FACTOR = {"ACTIVATIONS_SCALE_FACTOR": str(nbutils.find_sana("mini").scale_factors["transformer"])}
PER_PART = {"transformer": {"GPU": FACTOR, "CPU": nbutils.FLOAT32}, "vae_decoder": {"CPU": nbutils.FLOAT32}}
ON_GPU = {"transformer": ["GPU.0"], "vae_decoder": ["GPU.0"]}


@pytest.fixture
def reference(mini_folder):
    return on_cpu_in_float32(nbutils.Sana(mini_folder)).generate(PROMPT)


def factor_in_force(part):
    compiled = part.request
    if part._device.startswith("AUTO"):
        return float(compiled.get_property("DEVICE_PROPERTIES")["GPU.0"]["ACTIVATIONS_SCALE_FACTOR"])
    return float(compiled.get_property("ACTIVATIONS_SCALE_FACTOR"))


@pytest.mark.parametrize("device", ["GPU", "AUTO"])
def test_ruined_without_the_factor_and_right_with_it(mini, reference, device):
    nbutils.configure_pipeline(mini.pipeline, device, {})
    with pytest.raises(FloatingPointError, match="transformer returned NaN"):
        mini.generate(PROMPT)
    assert nbutils.psnr(mini.generate(PROMPT, allow_nan=True), reference) < 12
    assert mini.devices == ON_GPU | {"text_encoder": ["GPU.0"]}

    nbutils.configure_pipeline(mini.pipeline, device, PER_PART)
    assert nbutils.psnr(mini.generate(PROMPT), reference) > 45
    assert mini.devices.items() >= ON_GPU.items()
    assert factor_in_force(mini.pipeline.transformer) == float(FACTOR["ACTIVATIONS_SCALE_FACTOR"])
    assert factor_in_force(mini.pipeline.vae_decoder) in (-1, 8)  # not set, or its own stamp

    for without_gpu in ("AUTO:-GPU", "CPU"):
        nbutils.configure_pipeline(mini.pipeline, without_gpu, PER_PART)
        assert nbutils.psnr(mini.generate(PROMPT), reference) > 45
        assert mini.devices["transformer"] == ["CPU"]


@pytest.mark.parametrize(("device", "ruined"), [("GPU", False), ("AUTO", True)])
def test_the_substring_recipe_misses_auto(mini, reference, device, ruined):
    mini.generate(PROMPT)  # encodes the prompt on the CPU
    shared = {"CACHE_DIR": str(compiled_dir())}
    if device == "AUTO":
        shared["ENABLE_STARTUP_FALLBACK"] = False  # go straight to what every later picture looks like
    mini.pipeline.to(device)
    mini.pipeline.vae_decoder.ov_config = shared
    mini.pipeline.transformer.ov_config = shared | (FACTOR if "GPU" in device else {})
    assert (nbutils.psnr(mini.generate(PROMPT, allow_nan=True), reference) < 12) == ruined
    assert mini.devices.items() >= ON_GPU.items()


def test_compiling_trims_the_compiled_models(mini_folder, tmp_path, monkeypatch):
    decoder = nbutils.configure_pipeline(nbutils.Sana(mini_folder).pipeline, "GPU", {}).vae_decoder
    decoder.model = overflowing_model()  # it compiles in a second
    monkeypatch.setenv("NBUTILS_CACHE_DIR", str(tmp_path))
    for limit, is_kept in (("1", True), ("0", False)):
        monkeypatch.setenv("NBUTILS_COMPILED_GB", limit)
        decoder.clear_requests()
        decoder.compile()
        assert any(compiled_dir().iterdir()) == is_kept


def test_a_larger_size_in_the_demo_is_repaired_again(sprint_folder):
    sana = on_cpu_in_float32(nbutils.Sana(sprint_folder))
    reference = sana.generate(PROMPT, width=256, height=256)
    with nbutils.record_inputs(sana.pipeline) as recorded:
        sana.generate(PROMPT)
    sana.repair(recorded)
    nbutils.configure_pipeline(sana.pipeline, "AUTO", {})
    demo = nbutils.sana_demo(sana, PROMPT)
    demo.fields["width"].value = demo.fields["height"].value = 256
    demo.generate_button.click()
    assert demo.message.value == "Generated on GPU.0."
    assert nbutils.psnr(Image.open(io.BytesIO(demo.picture.value)), reference) > 35


@pytest.mark.parametrize("selected", [True, False])
def test_a_factor_spoils_attention_unless_the_mask_is_selected(selected):
    """Why the export rewrites Sana's mask. If the second case fails, the plugin has been mended."""
    rng, fill = np.random.default_rng(0), np.float32(-10000)
    inputs = {name: rng.standard_normal((2, 2, 64, 32), np.float32) for name in "qkv"}
    inputs["mask"] = np.float32(rng.random((2, 1, 1, 64)) < 0.2)
    *qkv, mask = parameters = [ops.parameter(a.shape, np.float32, name=name) for name, a in inputs.items()]
    bias = ops.multiply(ops.subtract(np.float32(1), mask), fill)
    if selected:
        bias = ops.select(ops.greater(mask, np.float32(0)), np.float32(0), fill)
    model = ov.Model([ops.scaled_dot_product_attention(*qkv, bias)], parameters)
    report = nbutils.compare_to_cpu(model, inputs, "GPU", {"GPU": FACTOR})
    assert (report.devices, report.ok) == (["GPU.0"], selected)
