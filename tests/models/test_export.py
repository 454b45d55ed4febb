import shutil

import nbutils
import pytest
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.checkpoint.models import SIZES, edit_tensors
from tests.helpers import MINI


def test_an_unknown_weight_format_is_refused_before_any_download():
    with pytest.raises(ValueError, match="'fp16' or 'int8', not 'int3'"):
        nbutils.export_model("some/model", "feature-extraction", weight_format="int3")


@pytest.mark.slow
def test_a_missing_weight_is_not_exported_as_random_numbers(tmp_path):
    tf.BertModel(tf.BertConfig(**SIZES), add_pooling_layer=False).save_pretrained(tmp_path)
    assert nbutils.check_float16(tmp_path, runtime="openvino").ok  # the pooler is not exported
    lost = "encoder.layer.0.output.dense.weight"
    edit_tensors(tmp_path, lambda tensors: {name: tensors[name] for name in tensors.keys() - {lost}})
    with pytest.raises(RuntimeError, match=f"lacks weights of BertModel, such as {lost}"):
        nbutils.check_float16(tmp_path, runtime="openvino")
    with pytest.raises(RuntimeError, match=f"lacks weights of BertModel, such as {lost}"):
        nbutils.export_model(tmp_path, "feature-extraction", weight_format="int8")


@pytest.mark.slow
def test_a_weight_that_a_diffusers_part_lacks_is_named(tmp_path):
    from diffusers import SanaTransformer2DModel
    from nbutils.models.export_process import _from_pretrained

    part, file = MINI / "sana" / "transformer", "diffusion_pytorch_model.safetensors"
    shutil.copy(part / "config.json", tmp_path)
    save_file({k: v for k, v in load_file(part / file).items() if k != "proj_out.bias"}, tmp_path / file)
    with pytest.raises(SystemExit, match=r"lacks weights of SanaTransformer2DModel, such as proj_out\.bias"):
        _from_pretrained(SanaTransformer2DModel, tmp_path)
