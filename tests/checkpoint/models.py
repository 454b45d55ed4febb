"""Small models with random weights, as transformers saves them."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**SIZES, **TOKENS, "num_key_value_heads": 2, "head_dim": 16}
# Square matrices, so that a wrong orientation has the right shape. The models have 11 experts, as 10 sorts
# before 2.
EXPERTS = DECODER | {"intermediate_size": 64, "num_experts_per_tok": 2}
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 100}
TEXT = SIZES | TOKENS
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4}
WHISPER = {**TOKENS, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
IDS = torch.arange(3, 19)[None]

MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "untied llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, attention_bias=True)),
    "odd llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | {"intermediate_size": 37})),
    "answering llama": lambda: tf.LlamaForQuestionAnswering(tf.LlamaConfig(**DECODER)),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=100)),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5, decoder_start_token_id=0)),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(**SIZES, vocab_size=100)),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION, num_labels=50)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**DECODER, num_local_experts=2)),
    "qwen3-moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(**EXPERTS, num_experts=11, moe_intermediate_size=64)
    ),
    "gpt-oss": lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**EXPERTS, num_local_experts=11)),
    "granite-moe": lambda: tf.GraniteMoeForCausalLM(tf.GraniteMoeConfig(**EXPERTS, num_local_experts=11)),
    "resnet": lambda: tf.ResNetModel(tf.ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8)),
    "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**VISION)),
    "frozen norms": lambda: tf.RTDetrModel(
        tf.RTDetrConfig(
            backbone_config=tf.RTDetrResNetConfig(
                hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
            ),
            **{"encoder_hidden_dim": 32, "d_model": 32, "decoder_in_channels": [32] * 3, "decoder_layers": 1},
        )
    ),
    "clip": lambda: tf.CLIPModel(tf.CLIPConfig(text_config=TEXT, vision_config=VISION)),
    "clip text": lambda: tf.CLIPTextModel(tf.CLIPTextConfig(**TEXT)),
    "siglip": lambda: tf.SiglipModel(tf.SiglipConfig(text_config=TEXT, vision_config=VISION)),
    "base llama": lambda: tf.LlamaModel(tf.LlamaConfig(**DECODER)),
    "gemma": lambda: tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**DECODER)),
    "whisper": lambda: tf.WhisperForConditionalGeneration(tf.WhisperConfig(**WHISPER)),
    "qwen3.5": lambda: tf.Qwen3_5ForConditionalGeneration(
        tf.Qwen3_5Config(text_config=DECODER, vision_config={**QWEN_VISION, "out_hidden_size": 64})
    ),
    "qwen2-vl": lambda: tf.Qwen2VLForConditionalGeneration(
        tf.Qwen2VLConfig(text_config=DECODER, vision_config={**QWEN_VISION, "embed_dim": 64})
    ),
    # Saved under names that transformers changes while loading.
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(vision_config=tf.CLIPVisionConfig(**VISION), text_config=tf.LlamaConfig(**DECODER))
    ),
}


def saved(kind, folder, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = MODELS[kind]().to(dtype).eval()
    model.save_pretrained(folder, **options)
    return model


def with_tokenizer(folder):
    """One token for each letter."""
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyzĠ", start=3)}
    tf.GPT2Tokenizer(vocab={"<|endoftext|>": 0, "A": 1, "B": 2} | letters, merges=[]).save_pretrained(folder)
    return folder


def sensitive(kind, folder, dtype=torch.float32):
    """As in a trained model, the predictions are sharp, and some inputs of each layer are much larger."""
    model = saved(kind, folder)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=0.1)
        elif "norm" in name.lower() and name.endswith("weight"):
            weight.data.log_normal_(-0.5, 0.8)
    model.to(dtype).save_pretrained(with_tokenizer(folder))
    return model


def outputs(model):
    noise = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0)).to(
        model.device, model.dtype
    )
    name, ids = model.main_input_name, IDS.to(model.device)
    inputs = {name: {"input_ids": ids, "pixel_values": noise, "input_features": noise[:, 0, :8]}[name]}
    if hasattr(model, "logit_scale"):
        return torch.cat([model(ids, noise)[key] for key in ("text_embeds", "image_embeds")]).cpu()
    return model(**inputs, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0].cpu()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors) or tensors, file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
