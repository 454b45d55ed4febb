"""Every file of the source is rewritten, copied, or listed with the reason."""

import json
import os
import shutil
import signal
import stat

import nbutils
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from nbutils.__main__ import main
from nbutils.checkpoint import job

from tests.checkpoint.models import IDS, T5, contents, edit_json, edit_tensors, outputs, relative_error, saved
from tests.helpers import link_to_folder
from tests.mock_hub import serving

COPIED = [
    *(
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "3_Dense/pytorch_model.bin",
        "source.spm",
        "a.tiktoken",
    ),
    *(
        "additional_chat_templates/tools.jinja",
        "NOTICE",
        "README.md",
        "spk_dict.pt",
        "docs/deep/down/chart.png",
    ),
]
LEFT_OUT = {
    **dict.fromkeys(("pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "model.onnx"), ""),
    **dict.fromkeys(("consolidated.safetensors", "model.fp16.safetensors", "q4.gguf", ".env"), ""),
    "onnx/config.json": "onnx/",
    "checkpoint-9/config.json": "checkpoint-9/",
    ".git/lfs/objects/0": ".git/",
}


@pytest.fixture
def source(tmp_path):
    saved("llama", folder := tmp_path / "source")
    edit_json(folder / "config.json", my_note={"keep": [1, None]}, transformers_version="4.40.0")
    for name in [*COPIED, *LEFT_OUT]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    shutil.copy(folder / "model.safetensors", folder / "my_llama.safetensors")
    np.savez(tmp_path / "ids.npz", input_ids=IDS)
    return folder


def converting(source, target, _capsys):
    return nbutils.convert_checkpoint(source, target).as_json()["left_out"], {"quantization_config"}


def repairing(source, target, capsys):
    capsys.readouterr()
    main(
        [
            "check",
            str(source),
            "--inputs",
            str(target.with_name("ids.npz")),
            "--repair",
            str(target),
            "--json",
        ]
    )
    return json.loads(capsys.readouterr().out)["left_out"], set()


@pytest.mark.parametrize("from_hub", [False, True])
@pytest.mark.parametrize("tool", [converting, repairing])
def test_every_file_is_accounted_for(tool, from_hub, source, tmp_path, capsys, monkeypatch):
    before = contents(source)
    with serving(source, tmp_path, monkeypatch) as hub:
        left_out, new_keys = tool("some/llama" if from_hub else source, tmp_path / "out", capsys)
    after, copied = contents(tmp_path / "out"), [*COPIED, "generation_config.json"]
    assert set(after) == {*copied, "config.json", "model.safetensors"} and contents(source) == before
    assert all(after[name] == before[name] for name in copied)
    assert {item["name"] for item in left_out} == {
        "my_llama.safetensors",
        *(to or n for n, to in LEFT_OUT.items()),
    }
    assert {*hub.downloaded} & {"my_llama.safetensors", *LEFT_OUT} <= {"pytorch_model.bin.index.json"}
    config = json.loads(after["config.json"])
    assert {key: config[key] for key in config.keys() - new_keys} == json.loads(before["config.json"])
    modes = {stat.S_IMODE((tmp_path / "out" / name).stat().st_mode) for name in after}
    assert modes == {stat.S_IMODE((source / "NOTICE").stat().st_mode)}


def test_links_are_followed_but_not_in_a_circle(source, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "voice.json").write_text("{}")
    if link_to_folder(source / "voices", tmp_path / "shared") and link_to_folder(source / "loop", source):
        os.symlink("nowhere", source / "broken")
        report = nbutils.convert_checkpoint(source, tmp_path / "out")
        assert (tmp_path / "out" / "voices" / "voice.json").is_file()
        assert "no regular file): broken, loop/" in str(report)


def test_without_the_hub_the_report_says_that_files_may_be_missing(source, tmp_path, monkeypatch):
    with serving(source, tmp_path, monkeypatch) as hub:
        nbutils.fetch_model("some/llama")
        hub.status = 503
        report = nbutils.convert_checkpoint("some/llama", tmp_path / "out")
    assert "(the hub answered 503): files that were not downloaded" in str(report)
    assert (tmp_path / "out" / "1_Pooling" / "config.json").exists()


def test_an_untied_head_stays_untied_in_the_config(tmp_path):
    """T5's config class always says that it is tied, and transformers 4 would then drop the head."""
    model = tf.T5ForConditionalGeneration(
        tf.T5Config(**T5, decoder_start_token_id=0, tie_word_embeddings=False)
    )
    model.lm_head.weight = torch.nn.Parameter(torch.randn(100, 64))
    model.save_pretrained(tmp_path / "t5")
    edit_json(tmp_path / "t5" / "config.json", tie_word_embeddings=False)
    for given in (tmp_path / "t5", model):
        folder = nbutils.repair_float16(given, {"input_ids": IDS, "decoder_input_ids": IDS}, save_in=tmp_path)
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False


def test_weights_keep_their_precision_and_unused_tensors_are_listed(source, tmp_path, capsys):
    edit_json(source / "config.json", dtype="bfloat16")  # the file holds float32
    edit_tensors(source, lambda tensors: tensors | {"draft.weight": torch.ones(2)})
    folder = nbutils.repair_float16(source, {"input_ids": IDS}, save_to=tmp_path / "out")
    assert "does not load under that name): draft.weight\n" in capsys.readouterr().out
    ours, theirs = (safetensors.torch.load_file(one / "model.safetensors") for one in (folder, source))
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def test_a_result_that_does_not_load_as_it_was_written_is_not_kept(source, tmp_path, monkeypatch):
    model = tf.LlamaForCausalLM.from_pretrained(source)
    model.model.norm.register_forward_hook(lambda _, __, output: 2 * output)  # no file holds a hook
    with pytest.raises(nbutils.RepairError, match="change the float32 outputs by 50%"):
        nbutils.repair_float16(model, {"input_ids": IDS}, save_to=tmp_path / "out")
    write = job.Job.write

    def losing_a_tensor(self, folder):
        write(self, folder)
        edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if k != "model.norm.weight"})

    monkeypatch.setattr(job.Job, "write", losing_a_tensor)
    with pytest.raises(OSError, match="lacks tensors"):
        nbutils.convert_checkpoint(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no limit on the size of a file")
def test_a_failed_write_gets_one_line_and_status_2(source, tmp_path, capsys):
    import resource

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="2"):
            repairing(source, tmp_path / "out", capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    said = capsys.readouterr().err
    assert "Traceback" not in said and "nbutils: cannot write" in said.splitlines()[-1]
    assert {path.name for path in tmp_path.iterdir()} == {"source", "ids.npz"}


def add_adapter(folder):
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(folder))
    peft.get_peft_model(model, lora).save_pretrained(folder, save_embedding_layers=False)


@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.safetensors"])
def test_a_weight_that_a_model_with_an_adapter_lacks_is_not_made_up(source, file):
    add_adapter(source)
    tensors = safetensors.torch.load((source / file).read_bytes())
    del tensors[min(name for name in tensors if "1.self_attn.q_proj" in name)]
    safetensors.torch.save_file(tensors, source / file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"(lacks weights|does not fit).*1\.self_attn\.q_proj"):
        nbutils.check_float16(source, {"input_ids": IDS}, runtime="pytorch")


def test_an_adapter_is_refused_where_transformers_does_not_say_that_it_loaded(source, tmp_path, monkeypatch):
    add_adapter(source)
    target = nbutils.convert_checkpoint(source, tmp_path / "out").target
    monkeypatch.setattr("nbutils.models.folder.versions", lambda name: {name: "5.5.4"})
    for load, folder in ((nbutils.load_model, source), (nbutils.load_quantized, target)):
        with pytest.raises(ImportError, match=r"needs transformers 5\.15 or later"):
            load(folder)


def test_an_adapter_in_a_folder_that_names_no_class(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    (model := tf.BertModel(tf.BertConfig(**sizes))).save_pretrained(tmp_path, max_shard_size="100KB")
    lora = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    peft.get_peft_model(model, lora).eval().save_pretrained(tmp_path, save_embedding_layers=False)
    edit_json(tmp_path / "config.json", architectures=None)
    assert max(nbutils.output_errors(nbutils.load_model(tmp_path).model(IDS), model(IDS)).values()) < 1e-6


def test_an_adapter_beside_the_weights(source, tmp_path):
    base = outputs(tf.LlamaForCausalLM.from_pretrained(source))
    add_adapter(source)
    expected = outputs(tf.LlamaForCausalLM.from_pretrained(source))
    assert relative_error(base, expected) > 0.1
    assert relative_error(outputs(nbutils.load_model(source).model), expected) < 1e-6
    target = nbutils.convert_checkpoint(source, tmp_path / "out").target
    for loaded in (nbutils.load_quantized(target, device="cpu"), tf.LlamaForCausalLM.from_pretrained(target)):
        assert relative_error(outputs(loaded), expected) < 0.02
    repaired = nbutils.repair_float16(source, {"input_ids": IDS}, save_to=tmp_path / "repaired")
    assert relative_error(outputs(tf.LlamaForCausalLM.from_pretrained(repaired)), expected) < 1e-6
    # As earlier releases left it. Windows cannot delete a file that a model has mapped, so this is a copy.
    old = shutil.copytree(target, tmp_path / "old", ignore=shutil.ignore_patterns("adapter_model.*"))
    with pytest.raises(ValueError, match=r"no adapter_model\.safetensors; copy that from the original"):
        nbutils.load_quantized(old)


def test_a_class_that_reads_another_file_gets_its_folder(source, tmp_path, monkeypatch):
    class WithSpeakers(tf.LlamaForCausalLM):  # as Qwen2.5-Omni is
        @classmethod
        def from_pretrained(cls, path, **options):
            model = super().from_pretrained(path, **options)
            with open(tf.utils.cached_file(path, "spk_dict.pt")) as file:
                model.speakers = file.read()
            return model

    target = nbutils.convert_checkpoint(source, tmp_path / "out").target
    with serving(target, tmp_path, monkeypatch):
        for name in (target, "some/int8"):
            model = nbutils.load_quantized(name, WithSpeakers)
            assert (type(model), model.speakers) == (WithSpeakers, "spk_dict.pt")


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.complex64], ids=str)
def test_a_tensor_of_a_rare_dtype_is_not_called_quantized(source, tmp_path, dtype):
    edit_tensors(source, lambda tensors: tensors | {"table": (torch.arange(5) * 300).to(dtype)})
    target = nbutils.convert_checkpoint(source, tmp_path / "out").target
    assert safetensors.torch.load_file(target / "model.safetensors")["table"].tolist()[-1] == 1200
    with pytest.warns(UserWarning, match="does not use table"):
        nbutils.load_quantized(target, device="cpu")
