"""Converts a transformers model with optimum-intel, once."""

from pathlib import Path

from nbutils.errors import InputError
from nbutils.extras import check_versions, versions
from nbutils.openvino.frequencies import restore_frequencies_in
from nbutils.store.cache import cached
from nbutils.store.exporting import LIBRARIES, ProgressBar, run_exporter
from nbutils.store.folders import file_sizes, is_export, read_json, revision, what_instead
from nbutils.store.hub import SMALL_FILES, download, download_model, fetch_model, known_files, look_up
from nbutils.store.names import Name, locate

_CLI = "optimum.commands.optimum_cli"
_TASKS = {  # by how the name of the model's class ends
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForCTC": "automatic-speech-recognition",
    "": "feature-extraction",
}


def export_model(hub_id: Name, task: str, *, weight_format: str = "fp32") -> Path:
    """The cached export of a hub id or a folder. `task` is optimum's, such as `"feature-extraction"`.

    `weight_format` is `"fp32"`, `"fp16"` or `"int8"`, which NNCF compresses.
    """
    if weight_format not in ("fp32", "fp16", "int8"):
        raise InputError(f"weight_format must be 'fp32', 'fp16' or 'int8', not {weight_format!r}")
    check_versions("Exporting a model", "sana")
    name, source = locate(hub_id), fetch_model(hub_id).resolve()

    def build(target: Path) -> None:
        # Without a weight format, optimum quantizes a model of a billion parameters to int8.
        options = ["--task", task, "--weight-format", weight_format, "--disable-convert-tokenizer"]
        with ProgressBar(total=1, desc=f"Converting {name}"):
            run_exporter(str(name), _CLI, "export", "openvino", "-m", source, *options, target)
        for xml in target.glob("*/openvino_model.xml"):  # the parts of a diffusion pipeline
            restore_frequencies_in(xml)

    version = revision(source, file_sizes(source)) if isinstance(name, Path) else source.name
    key = {"source": str(name), "revision": version, "task": task, "libraries": versions(*LIBRARIES)}
    if weight_format != "fp32":
        key["weight_format"] = weight_format
    if (source / "model_index.json").exists():
        key["frequencies"] = "float32"
    return cached(Path(name).name, key, build)


def find_export(name: Name) -> Path:
    """The folder or the hub model if it is an export already. Otherwise it is exported, once."""
    folder = source = locate(name, ", nor an .xml or .onnx file")
    if isinstance(folder, str):
        listing = look_up(folder)
        files = known_files(listing)
        if is_export(files):
            folder = download(listing, [*SMALL_FILES, "*.xml", "*openvino*.bin"])
        elif "model_index.json" in files:
            folder = source = download_model(listing, pipeline=True)
        else:
            folder = fetch_model(folder)
    if is_export(files := file_sizes(folder)):
        return folder
    if "model_index.json" in files:
        return export_model(source, "text-to-image", weight_format="fp16")
    config = read_json(folder / "config.json") if "config.json" in files else {}
    if not (classes := config.get("architectures")):
        part = '; check a single part of one with runtime="pytorch"' if "_class_name" in config else ""
        hint = part or what_instead(folder)
        raise InputError(f"{name} holds no OpenVINO model, transformers model or diffusers pipeline{hint}")
    return export_model(source, next(task for end, task in _TASKS.items() if classes[0].endswith(end)))
