"""Narrow models of each family, with the default depths and windows, and so the default masks."""

import torch
import transformers
from transformers.models.maskformer.modeling_maskformer_swin import MaskFormerSwinModel

FAMILIES = {
    "Swin": transformers.SwinModel,
    "Swinv2": transformers.Swinv2Model,
    "Swin2SR": transformers.Swin2SRModel,
    "DonutSwin": transformers.DonutSwinModel,
    "MaskFormerSwin": MaskFormerSwinModel,
}


def build(family, model_class=None, **settings):
    model_class = model_class or FAMILIES[family]
    heads = [1] * 6 if family == "Swin2SR" else [1, 1, 2, 2]
    torch.manual_seed(0)
    config = model_class.config_class(
        **{"embed_dim": 8, "num_heads": heads, "initializer_range": 0.3} | settings
    )
    model = model_class(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias_table"):  # it starts at zero, which would hide a wrong index
            torch.nn.init.normal_(weight)
    return model


def shallow(family, model_class=None, **settings):
    return build(family, model_class, depths=[2] if family == "Swin2SR" else [2, 2, 2, 2], **settings)


def picture(height, width=None, batch=1):
    return torch.randn(batch, 3, height, width or height, generator=torch.Generator().manual_seed(height))
