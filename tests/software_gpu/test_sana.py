import io

import nbutils
import pytest
from PIL import Image

from tests.helpers import on_cpu_in_float32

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
    assert nbutils.psnr(mini.generate(PROMPT), reference) < 12
    assert mini.devices == ON_GPU | {"text_encoder": ["GPU.0"]}

    nbutils.configure_pipeline(mini.pipeline, device, PER_PART)
    assert nbutils.psnr(mini.generate(PROMPT), reference) > 17
    assert mini.devices.items() >= ON_GPU.items()
    assert factor_in_force(mini.pipeline.transformer) == float(FACTOR["ACTIVATIONS_SCALE_FACTOR"])
    assert factor_in_force(mini.pipeline.vae_decoder) == 8  # its stamp

    for without_gpu in ("AUTO:-GPU", "CPU"):
        nbutils.configure_pipeline(mini.pipeline, without_gpu, PER_PART)
        assert nbutils.psnr(mini.generate(PROMPT), reference) > 45
        assert mini.devices["transformer"] == ["CPU"]


@pytest.mark.parametrize(("device", "ruined"), [("GPU", False), ("AUTO", True)])
def test_the_substring_recipe_misses_auto(mini, reference, device, ruined):
    mini.generate(PROMPT)  # encodes the prompt on the CPU
    shared = {"CACHE_DIR": str(nbutils.cache_dir() / "nbutils-compiled")}
    if device == "AUTO":
        shared["ENABLE_STARTUP_FALLBACK"] = False  # go straight to what every later picture looks like
    mini.pipeline.to(device)
    mini.pipeline.vae_decoder.ov_config = shared
    mini.pipeline.transformer.ov_config = shared | (FACTOR if "GPU" in device else {})
    assert (nbutils.psnr(mini.generate(PROMPT), reference) < 12) == ruined
    assert mini.devices.items() >= ON_GPU.items()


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
