import io
import json
import math

import nbutils
import pytest
from PIL import Image


@pytest.fixture
def demo(mini, tmp_path):
    return nbutils.sana_demo(mini, "a blue cross", folder=tmp_path / "pictures")


def test_every_field_reaches_the_picture(demo, mini):
    request = {"negative_prompt": "a red circle", "seed": 3, "width": 96, "guidance": 2.0, "steps": 5}
    for name, value in {**request, "style": "anime"}.items():
        demo.fields[name].value = value
    demo.generate_button.click()
    picture = Image.open(io.BytesIO(demo.picture.value))
    assert picture.size == (96, 64)
    assert nbutils.psnr(picture, mini.generate("a blue cross, anime art, bold lines", **request)) == math.inf
    assert (demo.progress.value, demo.progress.max, demo.message.value) == (5, 5, "Generated on CPU.")


def test_saving_overwrites_nothing_and_keeps_the_parameters(demo, tmp_path):
    assert demo.save_button.disabled
    demo.fields["prompt"].value = "../a blue cross"
    demo.generate_button.click()
    demo.save_button.click()
    demo.save_button.click()
    saved = sorted((tmp_path / "pictures").iterdir())
    assert [path.name for path in saved] == ["a-blue-cross-1.png", "a-blue-cross-2.png"]
    assert json.loads(Image.open(saved[0]).text["parameters"])["seed"] == 0


def test_a_failed_save_is_shown(demo, tmp_path):
    (tmp_path / "pictures").touch()
    demo.generate_button.click()
    demo.save_button.click()
    assert "Not saved" in demo.message.value


@pytest.mark.parametrize(("field", "value"), [("prompt", " "), ("width", 50), ("height", 9600), ("seed", -1)])
def test_a_mistake_is_shown(demo, field, value):
    demo.fields["style"].value = "anime"
    demo.fields[field].value = value
    demo.generate_button.click()
    assert "Not generated" in demo.message.value
    assert field in demo.message.value
    assert not demo.generate_button.disabled


def test_sprint_has_no_negative_prompt(sprint_folder):
    demo = nbutils.sana_demo(nbutils.Sana(sprint_folder), "a red square")
    assert "negative_prompt" not in demo.fields
    demo.fields["steps"].value = 3
    demo.generate_button.click()
    assert demo.progress.value == 3


def test_psnr():
    black, grey = Image.new("RGB", (4, 4)), Image.new("RGB", (4, 4), (51, 51, 51))
    assert nbutils.psnr(grey, black) == pytest.approx(20 * math.log10(5))
