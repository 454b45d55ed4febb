import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils.openvino.frequencies import restore_frequencies

from tests.helpers import MINI, graph, run_in_float32


def save_sines(table, xml):
    ov.save_model(graph(lambda time: ops.sin(ops.multiply(time, np.float32(table)[None])), (1, 1)), xml)


def error_at_999(xml, table):
    return np.abs(run_in_float32(xml, [np.float32([[999]])]) - np.sin(999 * table)).max()


@pytest.mark.parametrize("steps", [128, 127])
def test_a_pipeline_exported_in_float16_keeps_its_frequencies(steps, tmp_path, monkeypatch, empty_cache):
    table, part = 1e4 ** (-np.arange(128) / steps), "transformer/openvino_model.xml"
    monkeypatch.setattr("nbutils.models.export.run_exporter", lambda *a: save_sines(table, a[-1] / part))
    save_sines(table, tmp_path / "stock.xml")
    folder = nbutils.export_model(MINI / "sana", "text-to-image", weight_format="fp16")
    assert error_at_999(folder / part, table) < 1e-3 < 0.1 < error_at_999(tmp_path / "stock.xml", table)


def test_another_table_is_left_alone(tmp_path):
    save_sines(5e3 ** (-np.arange(128) / 128), tmp_path / "other.xml")
    assert restore_frequencies(ov.Core().read_model(tmp_path / "other.xml")) == 0
