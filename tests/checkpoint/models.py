"""Small models with random weights, as transformers saves them."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 100}
DECODER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 100}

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
    "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**VISION)),
    "frozen norms": lambda: tf.RTDetrModel(
        tf.RTDetrConfig(
            backbone_config=tf.RTDetrResNetConfig(
                hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
            ),
            **{"encoder_hidden_dim": 32, "d_model": 32, "decoder_in_channels": [32] * 3, "decoder_layers": 1},
        )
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
