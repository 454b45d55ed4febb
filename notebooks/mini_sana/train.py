"""Train the mini Sana from nothing: `python train.py` rewrites sana/ and sprint/ beside it.

The classes are the ones that the published models use; only the sizes differ.
"""

import inspect
import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from diffusers import (
    AutoencoderDC,
    DPMSolverMultistepScheduler,
    SanaPipeline,
    SanaSprintPipeline,
    SanaTransformer2DModel,
    SCMScheduler,
)
from shapes import SIZE, SUBJECTS, random_picture, random_prompt
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.nn.functional import l1_loss, mse_loss
from transformers import Gemma2Config, Gemma2Model, GemmaTokenizer

WIDTH = 64  # int4 compression works in groups of 64
LATENT_CHANNELS = 8
EXAMPLES = 200 * len(SUBJECTS)
PROMPT_TOKENS = 24
OVERFLOW_GAIN = 64
# The pipeline puts this text before every prompt.
INSTRUCTION = inspect.signature(SanaPipeline.__call__).parameters["complex_human_instruction"].default


def make_tokenizer(prompts: list[str]) -> GemmaTokenizer:
    """One token for each word of the training prompts; any other text falls back to bytes."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{b:02X}>" for b in range(256))]
    trainer = trainers.BpeTrainer(special_tokens=special, show_progress=False)
    bpe.train_from_iterator([*prompts, *(line.lower() for line in INSTRUCTION), *INSTRUCTION], trainer)
    learned = json.loads(bpe.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    return GemmaTokenizer(vocab=learned["vocab"], merges=merges, add_bos_token=True)


def make_text_encoder(vocabulary: int) -> Gemma2Model:
    """Random and frozen: the transformer only needs different words to look different."""
    config = Gemma2Config(
        vocab_size=vocabulary,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        query_pre_attn_scalar=32,
    )
    encoder = Gemma2Model(config).eval()
    torch.nn.init.normal_(encoder.embed_tokens.weight, std=0.5)
    return encoder


def make_vae() -> AutoencoderDC:
    """As in DC-AE, the decoder starts with EfficientViT: linear attention and 5×5 depthwise convolutions."""
    channels, layers = (16, 16, 32, 64), (0, 1, 1, 1)
    return AutoencoderDC(
        latent_channels=LATENT_CHANNELS,
        encoder_block_out_channels=channels,
        decoder_block_out_channels=channels,
        encoder_layers_per_block=layers,
        decoder_layers_per_block=layers,
        encoder_qkv_multiscales=((),) * 4,
        decoder_block_types=("ResBlock", "ResBlock", "ResBlock", "EfficientViTBlock"),
        decoder_qkv_multiscales=((), (), (), (5,)),
        upsample_block_type="interpolate",
    )


def make_transformer(sprint: bool) -> SanaTransformer2DModel:
    return SanaTransformer2DModel(
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        num_layers=3,
        num_attention_heads=2,
        attention_head_dim=WIDTH // 2,
        num_cross_attention_heads=2,
        cross_attention_head_dim=WIDTH // 2,
        cross_attention_dim=WIDTH,
        caption_channels=WIDTH,
        mlp_ratio=2,
        sample_size=SIZE // 8,
        qk_norm="rms_norm_across_heads",
        guidance_embeds=sprint,
    )


def fit(model: torch.nn.Module, loss_of_batch: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    for step in range(1, steps + 1):
        loss = loss_of_batch()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"{type(model).__name__} {step}/{steps}: loss {loss.item():.4f}", flush=True)


def train_vae(vae: AutoencoderDC, pictures: torch.Tensor) -> torch.Tensor:
    """Returns the pictures' latents, scaled to unit variance."""

    def loss() -> torch.Tensor:
        batch = pictures[torch.randint(len(pictures), (16,))]
        latents = vae.encode(batch).latent
        # The noise teaches the decoder to forgive the transformer's small mistakes.
        decoded = vae.decode(latents + 0.15 * latents.std() * torch.randn_like(latents)).sample
        return l1_loss(decoded, batch) + mse_loss(decoded, batch) + 1e-3 * latents.square().mean()

    fit(vae, loss, steps=2500)
    with torch.no_grad():
        latents = torch.cat([vae.encode(batch).latent for batch in pictures.split(256)])
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    return latents * vae.config.scaling_factor


@torch.no_grad()
def embed(pipeline: SanaPipeline, prompts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Embeddings and masks of the prompts, followed by those of the empty negative prompt."""
    batches = [
        pipeline.encode_prompt(
            prompts[start : start + 100],
            max_sequence_length=PROMPT_TOKENS,
            complex_human_instruction=INSTRUCTION,
        )
        for start in range(0, len(prompts), 100)
    ]
    embeddings, masks, empty, empty_mask = (torch.cat(column) for column in zip(*batches, strict=True))
    return torch.cat([embeddings, empty[:1]]), torch.cat([masks, empty_mask[:1]])


def train_transformer(
    model: SanaTransformer2DModel, latents: torch.Tensor, texts: tuple[torch.Tensor, torch.Tensor], steps: int
) -> None:
    """Flow matching: predict the straight line from a picture to its noise."""
    embeddings, masks = texts

    def loss() -> torch.Tensor:
        rows = torch.randint(len(latents), (32,))
        dropped, time, guidance = torch.rand(3, len(rows))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        text = torch.where(dropped < 0.1, -1, rows)  # guidance needs the empty prompt
        time = (1.05 * time.sqrt()).clamp(max=1)  # Sprint starts at exactly 1
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1))
        # A plain Sana counts time up to 999, and Sprint up to 1.
        when = (time, guidance) if model.config.guidance_embeds else (999 * time,)
        predicted = model(noisy, embeddings[text], *when, encoder_attention_mask=masks[text])
        return mse_loss(predicted.sample, noise - clean)

    fit(model, loss, steps)


@torch.no_grad()
def induce_overflow(transformer: SanaTransformer2DModel) -> None:
    """Push the linear attention past float16's range. Its division cancels the gain in float32."""
    for block in transformer.transformer_blocks:
        block.attn1.norm_q.weight *= OVERFLOW_GAIN
        block.attn1.norm_k.weight *= OVERFLOW_GAIN


@torch.no_grad()
def as_sprint(transformer: SanaTransformer2DModel) -> SanaTransformer2DModel:
    """The same weights behind Sprint's inputs, to train on. It is not distilled, so it ignores guidance."""
    sprint = make_transformer(sprint=True)
    weights = {k.replace("time_embed.emb.", "time_embed."): v for k, v in transformer.state_dict().items()}
    sprint.load_state_dict(sprint.state_dict() | weights)
    for parameter in sprint.time_embed.guidance_embedder.linear_2.parameters():
        parameter.requires_grad_(False).zero_()
    return sprint


def main() -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    subjects = [SUBJECTS[i % len(SUBJECTS)] for i in range(EXAMPLES)]
    prompts = [random_prompt(*subject, rng) for subject in subjects]
    pixels = np.stack([random_picture(*subject, rng) for subject in subjects])
    pictures = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1

    tokenizer = make_tokenizer(prompts)
    shared = {"tokenizer": tokenizer, "text_encoder": make_text_encoder(len(tokenizer)), "vae": make_vae()}
    scheduler = DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    sana = SanaPipeline(**shared, transformer=make_transformer(sprint=False), scheduler=scheduler)
    latents, texts = train_vae(sana.vae, pictures), embed(sana, prompts)
    train_transformer(sana.transformer, latents, texts, steps=5000)
    sprint = SanaSprintPipeline(**shared, transformer=as_sprint(sana.transformer), scheduler=SCMScheduler())
    train_transformer(sprint.transformer, latents, texts, steps=2000)

    for name, pipeline in {"sana": sana, "sprint": sprint}.items():
        induce_overflow(pipeline.transformer)
        pipeline.to(dtype=torch.float16).save_pretrained(Path(__file__).parent / name)


if __name__ == "__main__":
    main()
