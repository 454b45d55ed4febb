"""Notebook 08 with a reader's own model, their mistakes and changed picks."""

import numpy as np
import torch
import transformers

from tests.notebooks.reader import Reader

CHECK = "my_verdict ="


def save_overflowing_llama(folder):
    """It has no tokenizer, so its inputs must be given."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, use_cache=False, **sizes))
    model.model.layers[0].mlp.up_proj.weight.data *= 2**23
    model.model.layers[0].mlp.down_proj.weight.data /= 2**23
    model.save_pretrained(folder)


def test_a_reader(tmp_path):
    save_overflowing_llama(tmp_path / "models" / "mine")
    np.savez(tmp_path / "mine.npz", input_ids=np.arange(16)[None])
    np.savez(tmp_path / "wrong.npz", input_ids=np.full((1, 4), 99))
    repaired = tmp_path.resolve() / "repaired"
    with Reader("08", tmp_path, NBUTILS_TORCH_DEVICE="cpu") as reader:
        answers = reader.run_all()
        assert (
            f"Saved as {repaired / 'AutoencoderKL-'}"
            in answers[reader.find("saved = nbutils.repair_float16(vae").id].text
        )
        assert "decode: Right in float16" in answers[reader.find(CHECK).id].text

        for name, cure in {
            "stabilityai/sdxl-vea": "not a folder or in a local cache",
            "https://huggingface.co/stabilityai/sdxl-vae/tree/main": "give the id stabilityai/sdxl-vae",
            "models/mine/model.safetensors": "give the folder",
            "model.onnx": 'runtime="openvino"',
            "models": "did you mean",
            " 'models/mine' ": "numpy.savez",
        }.items():
            reader.pick("torch_model", name)
            assert cure in reader.run(CHECK).refusal
        reader.pick("torch_inputs", "wrong.npz")
        assert "fails in float32" in reader.run(CHECK).refusal
        reader.pick("torch_inputs", "mine.npz")
        for folder in (repaired / "mine-1", repaired / "mine-2"):
            said = reader.run(CHECK).text
            assert "WRONG in float16" in said and f"Saved as {folder}" in said
        reader.pick("torch_model", str(folder))
        assert "Right in float16" in reader.run(CHECK).text

        reader.execute("device.options, device.value = ['cpu', 'cuda'], 'cuda'")  # as if there were a GPU
        assert "from 'cpu' to 'cuda': run the cells from 'Choose'" in reader.run("rival, ours =").refusal
