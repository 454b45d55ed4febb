import nbutils
import pytest


def test_an_unknown_weight_format_is_refused_before_any_download():
    with pytest.raises(ValueError, match="'fp16' or 'int8', not 'int3'"):
        nbutils.export_model("some/model", "feature-extraction", weight_format="int3")
