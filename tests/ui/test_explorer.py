import csv

import nbutils
import pandas as pd
import pytest
from nbutils.ui.front import Axis, draw_front

from tests.results.samples import peft_result, write


def run(name, accuracy, gigabytes, **others):
    return peft_result(
        name, last={"test accuracy": accuracy}, accelerator_memory_max=gigabytes * 1e9, **others
    )


@pytest.fixture
def explorer(tmp_path):
    runs = [run("lora", 0.4, 2), run("lora", 0.6, 2, seed=1), run("full", 0.7, 8), run("bad", 0.3, 9)]
    runs += [run("lora", 0.1, 1, accelerator="Card B"), run("crash", 1, 0.1, status="failed")]
    runs += [peft_result("pictures", last={"drift": 0.2})]
    return nbutils.explore_results(nbutils.load_results(write(tmp_path / "runs", *runs)), folder=tmp_path)


def front(explorer):
    return sorted(explorer.points[explorer.points.front].label)


def test_seeds_are_pooled_but_hardware_is_not(explorer):
    assert front(explorer) == ["full", "lora, Card A", "lora, Card B"]
    lora = explorer.points.iloc[0]
    assert (lora.runs, lora.y, lora.y_sd) == pytest.approx((2, 0.5, 0.02**0.5))
    assert "5 of 7 runs are plotted: 1 did not finish, and 1 lack" in explorer.message.value
    assert all(text in explorer.table.value for text in ("0.500 ± 0.141", "2.0 GB", "crash", "failed"))


def test_mixed_hardware_warns_only_where_it_matters(explorer):
    assert "accelerator_memory_max across different hardware: Card A; Card B" in explorer.message.value
    explorer.fields["x"].value = "file_size"
    assert "Warning" not in explorer.message.value
    explorer.fields["x"].value = "tokens_per_sec"
    assert "different hardware" in explorer.message.value
    explorer.fields["accelerator"].value = "Card B"
    assert "Warning" not in explorer.message.value and front(explorer) == ["lora"]
    explorer.fields["accelerator"].index = 0
    assert explorer.fields["accelerator"].label == "all" and "different hardware" in explorer.message.value


def test_a_direction_is_known_or_asked_for(explorer):
    before = explorer.picture.value
    explorer.fields["y"].value = "drift"
    assert explorer.fields["y direction"].value == "lower" and front(explorer) == ["pictures"]
    assert explorer.picture.value != before
    explorer.fields["y"].value = "learning_rate"
    assert explorer.fields["y direction"].value is None and front(explorer) == []
    assert explorer.fields["y direction"].label == "which way is better?"
    explorer.fields["y direction"].value = "higher"
    assert front(explorer) == ["lora, Card B"]


def test_nothing_to_plot_hides_the_old_picture(explorer):
    explorer.fields["y"].value = "drift"
    explorer.fields["accelerator"].value = "Card B"
    assert explorer.picture.layout.display == "none" and "0 of 1 runs" in explorer.message.value


def test_a_long_time_keeps_its_unit():
    frame = pd.DataFrame({"experiment_name": ["a"], "total_time": [3111.4], "loss": [0.5]})
    assert "3,111 s" in nbutils.explore_results(frame).table.value


def test_one_metric_can_be_on_both_axes(explorer):
    explorer.fields["x"].value = "test_accuracy"
    assert front(explorer) == ["full"] and "Not drawn" not in explorer.message.value


def test_the_fronts_labels_do_not_overlap(explorer):
    points = pd.concat([explorer.points] * 2).assign(label=[f"experiment {n}" for n in range(8)])
    figure = draw_front(points, Axis("x", "lower"), Axis("y", "higher"), "")
    labels = {text.get_text(): text.get_window_extent() for text in figure.axes[0].texts if text.get_text()}
    assert labels.keys() >= set(points[points.front].label)
    assert all(box.count_overlaps(list(labels.values())) == 1 for box in labels.values())


def test_text_stays_text(tmp_path):
    risky = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "1e-4", "007"]
    plain = ["<img src=x onerror=alert(1)>", r"$\nonsense$", 'a,"b"\nc', "größe", "8-bit"]
    frame = pd.DataFrame({"experiment_name": risky + plain, "=loss": -0.5, "accuracy": 0.5})
    explorer = nbutils.explore_results(frame.assign(accelerator="<b>"), folder=tmp_path)
    assert "<img" not in explorer.table.value and explorer.picture.value
    for _ in range(2):
        explorer.export_button.click()
    assert "results-2.csv" in explorer.saved.value
    with (tmp_path / "results-1.csv").open(encoding="utf-8-sig", newline="") as file:
        heading, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert heading[1] == "'=loss" and {row[1] for row in rows} == {-0.5}
    assert [row[0] for row in rows] == [f"'{name}" for name in risky] + plain


def test_the_export_follows_the_filters(explorer, tmp_path):
    explorer.fields["accelerator"].value = "Card B"
    explorer.export_button.click()
    saved = pd.read_csv(tmp_path / "results-1.csv")
    assert list(saved.test_accuracy) == [0.1] and saved.drift.isna().all()


def test_bad_arguments():
    frame = pd.DataFrame({"experiment_name": ["a"], "loss": [1.0]})
    with pytest.raises(ValueError, match="the metrics are loss"):
        nbutils.explore_results(frame, x="loss * 2")
    with pytest.raises(ValueError, match="at least one row"):
        nbutils.explore_results(frame[:0])
    with pytest.raises(TypeError, match="load_results"):
        nbutils.explore_results("results/")
