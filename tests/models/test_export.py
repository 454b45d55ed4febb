import nbutils
import pytest
import transformers as tf

from tests.checkpoint.models import SIZES, edit_tensors


def test_an_unknown_weight_format_is_refused_before_any_download():
    with pytest.raises(ValueError, match="'fp16' or 'int8', not 'int3'"):
        nbutils.export_model("some/model", "feature-extraction", weight_format="int3")


@pytest.mark.slow
def test_a_missing_weight_is_not_exported_as_random_numbers(tmp_path):
    tf.BertModel(tf.BertConfig(**SIZES), add_pooling_layer=False).save_pretrained(tmp_path)
    assert nbutils.check_float16(tmp_path, runtime="openvino").ok  # the pooler is not exported
    lost = "encoder.layer.0.output.dense.weight"
    edit_tensors(tmp_path, lambda tensors: {name: tensors[name] for name in tensors.keys() - {lost}})
    with pytest.raises(ValueError, match=f"lacks weights of BertModel, such as {lost}"):
        nbutils.check_float16(tmp_path, runtime="openvino")
