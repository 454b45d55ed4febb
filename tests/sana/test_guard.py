"""The guard is told that AUTO means a GPU; the CPU does the drawing."""

import nbutils
import pytest
from nbutils.sana import guard

from tests.helpers import on_cpu_in_float32

PROMPT = "a red circle"


@pytest.fixture
def sana(sprint_folder, monkeypatch):
    monkeypatch.setattr(guard, "resolve_device", lambda device: ["GPU"])
    return nbutils.Sana(sprint_folder)


def transformer_peak(sana, size):
    with nbutils.record_inputs(sana.pipeline) as recorded:
        sana.generate(PROMPT, width=size, height=size)
    return nbutils.find_overflow(sana.pipeline.transformer.model, recorded["transformer"][-2:]).peak


def test_the_repair_is_renewed_for_a_larger_picture(sana):
    with nbutils.record_inputs(on_cpu_in_float32(sana).pipeline) as recorded:
        sana.generate(PROMPT)
    assert sana.repair(recorded) == {}
    first_repair = sana.pipeline.transformer.model.clone()
    assert transformer_peak(sana, 256) <= 8192
    with nbutils.record_inputs(sana.pipeline) as large:
        sana.generate(PROMPT, width=256, height=256)
    first_repair.reshape({name: list(value.shape) for name, value in large["transformer"][0].items()})
    assert nbutils.find_overflow(first_repair, large["transformer"]).peak > 4 * 8192
    sana.restore()
    assert transformer_peak(sana, 64) > 65504


def test_the_demo_warns_when_a_factor_is_too_small_for_the_size(sana):
    demo = nbutils.sana_demo(sana, PROMPT)
    demo.fields["width"].value = demo.fields["height"].value = 256
    for factor, warned in ((384, True), (8192, False)):
        per_part = {"transformer": {"GPU": {"ACTIVATIONS_SCALE_FACTOR": str(factor)}}}
        nbutils.configure_pipeline(sana.pipeline, "AUTO:CPU,GPU", per_part)
        demo.generate_button.click()
        assert demo.message.value.startswith("Generated")
        assert ("transformer overflows float16" in demo.message.value) == warned
        assert sana.pipeline._device == "AUTO:CPU,GPU"


def test_repair_needs_a_whole_generation(sana):
    with pytest.raises(ValueError, match="record_inputs"):
        sana.repair({})
