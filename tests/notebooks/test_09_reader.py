"""Notebook 09 in a reader's hands: their own models and text, and their mistakes, in one kernel."""

from tests.checkpoint.models import contents, saved, sensitive
from tests.notebooks.reader import Reader


def converting(reader, **picks):
    for name, value in picks.items():
        reader.pick(name, value)
    return reader.run("own-convert")


def test_a_reader_gets_a_verdict_or_a_short_message(tmp_path):
    sensitive("llama", tmp_path / "llama")
    saved("resnet", tmp_path / "resnet")
    (tmp_path / "my text.txt").write_text("some words of my own " * 100, encoding="utf-16")
    with Reader("09", tmp_path) as reader:
        answers = reader.run_all()
        assert "Quality: ruined" in answers["ruined-quality"].text
        assert all("Quality: usable" in answers[cell].text for cell in ("calibrated", "own-convert"))

        assert "no layer that can be quantized" in converting(reader, checkpoint="resnet").refusal
        assert "there is no file" in converting(reader, checkpoint="llama", calibration="no such").refusal
        said = converting(reader, calibration='"my text.txt"', output="mine").text
        assert "tokens of your text" in said and "KL divergence from the original" in said
        first = contents(tmp_path / "mine")
        said = converting(reader, check_inputs="my text.txt", tolerance=1e-9).text
        assert "never overwritten" in said and "PAST the limit" in said
        assert contents(tmp_path / "mine") == first

        reader.pick_another_card()
        assert "torch_device was changed" in reader.run("calibrated").refusal
