"""Every report is text, HTML and JSON in the same way."""

import json
import math
from pathlib import Path

import pytest
from nbutils.audit.placement.report import Event, PlacementReport
from nbutils.checkpoint.quality_report import QualityReport
from nbutils.checkpoint.report import ConversionReport, LeftAlone
from nbutils.float16.openvino.overflow import OverflowReport, TensorPeak
from nbutils.models.compare_device import Comparison

NAME = "<b>&"
REPORTS = [
    Comparison({NAME: math.inf}, 0.05, "GPU", [NAME]),
    OverflowReport([TensorPeak(NAME, 1e5, "MatMul", "", 1)], None, False, {}),
    PlacementReport(
        "stand-in", [Event("a.py", 1, NAME, "b.py", 2, NAME, "", "other", "sync", "item", 4)], 3, object()
    ),
    quality := QualityReport(errors={NAME: 0.01}, judged_by=("relative_error",)),
    ConversionReport(
        *(Path("a"), 8, None, 9, 5, {NAME: 0.01}, (LeftAlone(NAME, "tied", 2),), 1.0),
        *(quality, 8.1, {NAME: 8}, (), ""),
    ),
]


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: type(report).__name__)
def test_a_users_name_stays_text_in_each_form(report):
    html, fields = report._repr_html_(), report.as_json()
    assert NAME in repr(report) and NAME in str(report)
    assert "&lt;b&gt;&amp;" in html and "<b>" not in html and "<table><tr><th" in html
    assert NAME in json.dumps(fields, allow_nan=False) and json.loads(json.dumps(fields)) == fields


def test_a_table_with_only_its_heading_is_left_out():
    report = PlacementReport("cuda", [], 3, None)
    assert repr(report) == "0 uploads and 0 syncs in one forward pass of 3 operations, on cuda"
    assert report._repr_html_() == f"<p>{report}</p>"
