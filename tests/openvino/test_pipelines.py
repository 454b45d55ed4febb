import nbutils
import pytest
from nbutils import configure_pipeline

from tests.helpers import SCALE

PROMPT = "a red circle"


def threads(count):
    return {"transformer": {"CPU": {"INFERENCE_NUM_THREADS": count}, "GPU": SCALE}}


def test_a_setting_reaches_one_part_before_and_after_compiling(mini):
    pipeline = mini.pipeline
    for count in (1, 2):
        configure_pipeline(pipeline, "cpu", threads(count))
        mini.generate(PROMPT, steps=1)
        assert pipeline.transformer.request.get_property("INFERENCE_NUM_THREADS") == count
    assert pipeline.vae_decoder.ov_config == pipeline.ov_config
    assert "INFERENCE_NUM_THREADS" not in pipeline.ov_config


def test_only_the_changed_part_is_compiled_again(mini):
    configure_pipeline(mini.pipeline, "CPU", threads(1)).compile()
    decoder = mini.pipeline.vae_decoder.request
    configure_pipeline(mini.pipeline, "CPU", {})
    assert mini.pipeline.vae_decoder.request is decoder
    assert mini.pipeline.transformer.request is None
    assert mini.pipeline.transformer.ov_config == mini.pipeline.ov_config


def test_settings_follow_the_pipelines_own_change_of_device(mini):
    configure_pipeline(mini.pipeline, "AUTO", threads(1)).to("CPU").compile()
    assert mini.pipeline.transformer.ov_config == mini.pipeline.ov_config | {"INFERENCE_NUM_THREADS": 1}


@pytest.mark.parametrize(
    ("device", "per_part", "cause"),
    [
        ("AUTO", {"vae": {}}, "no part 'vae'.*vae_decoder"),
        ("AUTO", {"transformer": SCALE}, "maps each device"),
        ("GPU.9", {}, "not present"),
    ],
)
def test_a_mistake_changes_nothing(mini, device, per_part, cause):
    with pytest.raises(ValueError, match=cause):
        configure_pipeline(mini.pipeline, device, per_part)
    assert mini.pipeline._device == "CPU"


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="optimum-intel diffusion pipeline"):
        configure_pipeline(object(), "CPU", {})


@pytest.mark.parametrize("configured", [False, True])
def test_recorded_inputs_run_and_recording_stops(mini, configured):
    if configured:
        configure_pipeline(mini.pipeline, "CPU", threads(1))
    with nbutils.record_inputs(mini.pipeline) as recorded:
        picture = mini.generate(PROMPT, steps=3)
    assert mini.generate(PROMPT, steps=3) == picture
    assert {name: len(calls) for name, calls in recorded.items()} == {
        "text_encoder": 2,
        "transformer": 3,
        "vae_decoder": 1,
    }
    assert len({step["timestep"][0] for step in recorded["transformer"]}) == 3
    for name, part in mini.pipeline.components.items():
        assert nbutils.compare_to_cpu(part.model, recorded[name], "CPU", {"CPU": nbutils.FLOAT32}).ok
