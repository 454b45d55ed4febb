"""Writes a Sana-Sprint 0.6B with random weights: `python benchmarks/random_sana.py FOLDER`.

Its pictures are noise. Its time and memory are those of the real model.
"""

import shutil
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderDC, SanaTransformer2DModel
from transformers import AutoModel, Gemma2Config

MINI = Path(__file__).parents[1] / "notebooks" / "mini_sana" / "sprint"


def write_random_sana(folder: Path) -> None:
    torch.manual_seed(0)
    for name in ("tokenizer", "scheduler"):
        shutil.copytree(MINI / name, folder / name, dirs_exist_ok=True)
    # Gemma2Config's defaults are those of Gemma-2 2B.
    AutoModel.from_config(Gemma2Config(), dtype=torch.bfloat16).save_pretrained(
        folder / "text_encoder", max_shard_size="5GB"
    )
    SanaTransformer2DModel(
        num_layers=28,
        num_attention_heads=36,
        num_cross_attention_heads=16,
        cross_attention_head_dim=72,
        cross_attention_dim=1152,
        guidance_embeds=True,
        qk_norm="rms_norm_across_heads",
    ).bfloat16().save_pretrained(folder / "transformer")
    blocks = ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3
    AutoencoderDC(
        encoder_block_types=blocks,
        decoder_block_types=blocks,
        upsample_block_type="interpolate",
        downsample_block_type="Conv",
        scaling_factor=0.41407,
    ).save_pretrained(folder / "vae")
    shutil.copy(MINI / "model_index.json", folder)


if __name__ == "__main__":
    write_random_sana(Path(sys.argv[1]))
