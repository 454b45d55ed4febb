import copy
import io
from functools import partial

import nbutils
import peft
import pytest
import torch
from nbutils.kernels.int8.packed import Packed
from torch._dynamo.testing import CompileCounterWithBackend

from tests.checkpoint.models import IDS, relative_error, saved

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    """Counts them, and saves Inductor's half a minute. Notebook 05's test runs Inductor."""
    counter, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", partial(compile, backend=lambda *given, **_: counter(*given)))
    return counter


def converted(kind, folder, **options):
    saved(kind, folder / "source")
    return nbutils.convert_checkpoint(folder / "source", folder / "int8", check=False, **options).target


def logits(model, tokens=4, **options):
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    ids, mask = IDS.view(2, -1), (IDS > 5).view(2, -1)
    result = model.generate(
        ids, attention_mask=mask, **lengths, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(result.logits)


@pytest.mark.parametrize("kind", ["llama", "qwen3-moe", "gpt2"])
def test_generate_compiles_once_and_keeps_the_kernel(kind, tmp_path, graphs, monkeypatch):
    folder = converted(kind, tmp_path)
    model, eager = (nbutils.load_quantized(folder, device="cpu", compile=x) for x in (True, False))
    monkeypatch.delattr(Packed, "floats")
    for tokens in (4, 9):
        assert relative_error(logits(model, tokens), logits(eager, tokens)) < 1e-5
    assert graphs.frame_count == 1


def test_a_model_that_has_changed_is_compiled_again(tmp_path, graphs):
    model = nbutils.load_quantized(converted("llama", tmp_path), device="cpu", compile=True)
    before = logits(model)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)
    eager = copy.deepcopy(model)
    eager.generation_config.disable_compile = True
    assert relative_error(logits(model), logits(eager)) < 1e-5 < 0.01 < relative_error(logits(model), before)
    assert graphs.frame_count == 2


@torch.no_grad()
def test_export(tmp_path, monkeypatch):
    model = nbutils.load_quantized(converted("llama", tmp_path, bits=4, calibration=False), device="cpu")
    inputs, file = {"input_ids": IDS, "use_cache": False, "return_dict": False}, io.BytesIO()
    monkeypatch.delattr(Packed, "floats")
    torch.export.save(program := torch.export.export(model, (), inputs), file)
    assert str(program.graph).count("nbutils.quantized_linear") == 14
    assert relative_error(torch.export.load(file).module()(**inputs)[0], model(**inputs)[0]) < 1e-5


def test_refusals(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="BertForMaskedLM does not generate"):
        nbutils.load_quantized(converted("bert", tmp_path / "bert"), compile=True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ValueError, match=r"needs a C\+\+ compiler, and no-such-compiler is not"):
        nbutils.load_quantized(converted("llama", tmp_path), compile=True)
