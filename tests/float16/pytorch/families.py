"""Tiny models of real families. Each has an induced overflow, at the place that a public report names."""

import diffusers
import torch
import transformers as tf

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
GEMMA = {**SIZES, "num_key_value_heads": 1, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
GAINS = (10, 3000, 30000, 40000)


def with_large_post_norms(model, embedding_size=0.125):
    """huggingface/transformers pull 37226: their gains push the residual stream past 65,504."""
    decoder = getattr(model, "model", model)
    decoder.embed_tokens.weight.normal_(0, embedding_size)
    for layer, gain in zip(decoder.layers, GAINS, strict=True):
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.uniform_(0.02 * gain, 0.1 * gain)[:3] = gain
    return model


def gemma3(embedding_size=0.125):
    config = tf.Gemma3TextConfig(num_hidden_layers=4, max_position_embeddings=128, **GEMMA)
    return with_large_post_norms(tf.Gemma3ForCausalLM(config), embedding_size)


def embedding_gemma():
    """unslothai/unsloth pull 4014: it has Gemma 3's overflow."""
    config = tf.Gemma3TextConfig(num_hidden_layers=4, use_bidirectional_attention=True, **GEMMA)
    return with_large_post_norms(tf.Gemma3TextModel(config))


def mt5():
    """huggingface/transformers pull 10956: the results of the feed-forward layers overflow."""
    config = tf.MT5Config(vocab_size=128, d_model=64, d_ff=128, d_kv=32, num_layers=3, num_heads=2)
    model = tf.MT5ForConditionalGeneration(config)
    for stack in (model.encoder, model.decoder):
        stack.block[1].layer[-1].DenseReluDense.wo.weight[:3] *= 1e5
    return model


def flux():
    """huggingface/diffusers pull 9097: its streams overflow, and diffusers clips them in float16."""
    sizes = {
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "axes_dims_rope": (4, 4, 8),
        "in_channels": 8,
    }
    model = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=1, joint_attention_dim=16, pooled_projection_dim=16, **sizes
    )
    model.transformer_blocks[1].ff_context.net[2].weight[:3] *= 4e6
    return model


def phi3():
    """Only the values in its fused weight overflow. Its rotary embedding splits the other slices again."""
    model = tf.Phi3ForCausalLM(tf.Phi3Config(num_hidden_layers=1, pad_token_id=0, **SIZES))
    attention = model.model.layers[0].self_attn
    attention.qkv_proj.weight[128:] *= 2**20
    attention.o_proj.weight /= 2**10
    return model


def experts(model):
    """ROCm/hip-ep pull 168: the down projections grow with depth."""
    model.model.embed_tokens.weight.normal_(0, 4)
    for layer, gain in zip(model.model.layers, (1, 8000), strict=True):
        layer.mlp.experts.gate_up_proj.normal_(0, 0.2)
        layer.mlp.experts.down_proj.normal_(0, 0.6 * gain)
    return model


EXPERTS = {
    **SIZES,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "Gemma 2": lambda: with_large_post_norms(
        tf.Gemma2ForCausalLM(tf.Gemma2Config(num_hidden_layers=4, **GEMMA))
    ),
    "Gemma 3": gemma3,
    "Gemma 3 with small embeddings": lambda: gemma3(0.002),
    "EmbeddingGemma": embedding_gemma,
    "Phi-3": phi3,
    "mT5": mt5,
    "Flux": flux,
    "Qwen3-MoE": lambda: experts(
        tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=64, **EXPERTS))
    ),
    "gpt-oss": lambda: experts(tf.GptOssForCausalLM(tf.GptOssConfig(num_local_experts=4, **EXPERTS))),
}


def build(name):
    torch.manual_seed(0)
    with torch.no_grad():
        return FAMILIES[name]().eval()


def inputs_for(model, length):
    if isinstance(model, diffusers.FluxTransformer2DModel):
        return {
            "hidden_states": torch.randn(2, length, 8),
            "encoder_hidden_states": torch.randn(2, length // 2, 16),
            "pooled_projections": torch.randn(2, 16),
            "timestep": torch.tensor([0.25, 0.75]),
            "img_ids": torch.randint(8, (length, 3)).float(),
            "txt_ids": torch.zeros(length // 2, 3),
        }
    names = ["input_ids", *(["decoder_input_ids"] if model.config.is_encoder_decoder else [])]
    return {name: torch.randint(3, 128, (2, length)) for name in names}
