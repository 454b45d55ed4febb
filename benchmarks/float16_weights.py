"""The repair of PyTorch models by their weights, on inputs that it never saw. float16 is emulated on the CPU.

python benchmarks/float16_weights.py targets | time | large | sensitivity | architectures

It needs the `notebooks` extra, and downloads the models. `large` takes about ten minutes and 10 GB.
"""

import contextlib
import copy
import io
import math
import shutil
import sys
import tempfile
from functools import cache, partial
from typing import Any

import diffusers
import nbutils
import numpy as np
import torch
import transformers
from nbutils.models.folder import open_model
from nbutils.models.inputs import photograph
from nbutils.models.kinds import Kind
from nbutils.models.pytorch_inputs import as_samples
from nbutils.models.pytorch_model import load_pretrained
from nbutils.report import percent, text_table
from PIL import Image
from sklearn.datasets import load_sample_image
from timing import in_turns, ratio

VAE, T5 = "stabilityai/sdxl-vae", "google/flan-t5-small"
SPIKED = (
    *(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
    ),
    *("openai/whisper-tiny", "microsoft/resnet-50", "facebook/dinov2-small"),
)
SENTENCES = (
    "Which river flows through Paris, and where does it end?",
    "Translate to French: My neighbour keeps bees, and gives us a jar of honey every autumn.",
    "Is this review good or bad? The soup was cold, and we waited an hour for it. " * 8,
)
UNSEEN = {name: Image.fromarray(load_sample_image(f"{name}.jpg")) for name in ("china", "flower")}


@cache
def model_of(name: str) -> Any:
    return load_pretrained(open_model(name, "This benchmark", [*Kind])).float()


def pixels(picture: Image.Image, side: int) -> torch.Tensor:
    return torch.from_numpy(np.asarray(picture.resize((side, side)), np.float32) / 127.5 - 1).permute(
        2, 0, 1
    )[None]


def encode(vae: Any, picture: torch.Tensor) -> torch.Tensor:
    return vae.encode(picture.to(vae.dtype)).latent_dist.mode()


def decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    return vae.decode(latents.to(vae.dtype)).sample


def round_trip(vae: Any, picture: torch.Tensor) -> torch.Tensor:
    return decode(vae, encode(vae, picture))


def cast(model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    return torch.nn.Module.to(copy.deepcopy(model), dtype)


def decibels(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    """PSNR before the picture is clipped or rounded to 8 bits. Pixels run from -1 to 1."""
    error = (ours.double() - theirs).square().mean().item()
    return "NaN" if math.isnan(error) else f"{10 * math.log10(4 / error):.1f}" if error else "equal"


def error_of(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return ((ours.double() - theirs).norm() / theirs.norm()).item()


def contestants(original: torch.nn.Module, repaired: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        ".half()": cast(original, torch.float16),
        "bfloat16": cast(original, torch.bfloat16),
        "repaired, float16": cast(repaired, torch.float16),
        "repaired, float32": repaired,
    }


def repaired_at(side: int) -> torch.nn.Module:
    picture = pixels(photograph(), side)
    both = [partial(encode, picture=picture), partial(decode, latents=encode(model_of(VAE), picture))]
    return nbutils.repair_float16(model_of(VAE), both)


def compare_vaes(vaes: dict[str, torch.nn.Module], pictures: dict[str, torch.Tensor]) -> None:
    rows = [("PSNR in dB", *vaes)]
    for name, picture in pictures.items():
        truth = decode(model_of(VAE), latents := encode(model_of(VAE), picture))
        with nbutils.gpu_arithmetic():
            rows.append((f"decode {name}", *(decibels(decode(v, latents), truth) for v in vaes.values())))
            rows.append(
                (f"round trip {name}", *(decibels(round_trip(v, picture), truth) for v in vaes.values()))
            )
    print(text_table(rows))


def text_inputs(name: str, sentence: str) -> dict[str, torch.Tensor]:
    ids = transformers.AutoTokenizer.from_pretrained(nbutils.fetch_model(name))(
        sentence, return_tensors="pt"
    ).input_ids
    if not model_of(name).config.is_encoder_decoder:
        return {"input_ids": ids}
    return {"input_ids": ids, "decoder_input_ids": torch.nn.functional.pad(ids, (1, 0))}


def targets() -> None:
    pictures = {f"{name}, {side} px": pixels(p, side) for side in (128, 256) for name, p in UNSEEN.items()}
    pictures["noise, 128 px"] = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0)) * 2 - 1
    compare_vaes(contestants(model_of(VAE), nbutils.repair_float16(VAE)), pictures)
    for name in (T5, "google/flan-t5-base"):
        models = contestants(model_of(name), nbutils.repair_float16(name))
        rows = [(f"{name}, logits", *models)]
        for inputs in (text_inputs(name, sentence) for sentence in SENTENCES):
            truth = model_of(name)(**inputs).logits
            with nbutils.gpu_arithmetic():
                errors = [percent(error_of(model(**inputs).logits, truth)) for model in models.values()]
            rows.append((f"{inputs['input_ids'].numel()} tokens", *errors))
        print(text_table(rows))


def time() -> None:
    vae, t5, text = model_of(VAE), model_of(T5), text_inputs(T5, SENTENCES[1])
    jobs: dict[str, Any] = {"flan-t5-small": (t5, lambda model: model(**text).logits)}
    for side in (64, 256):
        picture = pixels(photograph(), side)
        jobs[f"decode, {side} px"] = vae, partial(decode, latents=encode(vae, picture))
        jobs[f"encode, {side} px"] = vae, partial(encode, picture=picture)
    for name, (model, sample) in jobs.items():
        runs: dict[str, Any] = {
            "plain": partial(sample, model),
            "check": partial(nbutils.check_float16, model, sample),
            "repair": partial(nbutils.repair_float16, model, sample, quiet=True),
        }
        times = in_turns(runs, rounds=5)
        allowed = [5 * seconds + 2 for seconds in times["plain"]]
        medians = ", ".join(f"{kind} {np.median(taken):.2f} s" for kind, taken in times.items())
        print(f"{name}: {medians}; repair / (5 plain + 2 s) = {ratio(times['repair'], allowed)}", flush=True)


def large() -> None:
    repaired, picture = repaired_at(64), pixels(UNSEEN["china"], 1024)
    vaes = contestants(model_of(VAE), repaired)
    peaks: list[float] = []
    for module in vaes["repaired, float16"].modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.GroupNorm):
            module.register_forward_hook(
                lambda _, given, out: peaks.extend(t.abs().max().item() for t in (*given, out))
            )
    compare_vaes(
        {name: vaes[name] for name in ("bfloat16", "repaired, float16")}, {"china, 1024 px": picture}
    )
    print(f"The largest value into or out of a convolution or a norm is {max(peaks):,.0f}.")


def sensitivity() -> None:
    """All in float32, on the original. The only fault is that the picture is rounded to float16."""
    vae, seen = model_of(VAE), {}
    names = (
        "encoder.down_blocks.3",
        "encoder.mid_block.attentions.0",
        "encoder.conv_norm_out",
        "encoder",
        "decoder",
    )
    for name in names:
        vae.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    rows: list[Any] = [
        ("error after", "input", *names[:3], "latents", "its 3 worst pixels' share", "picture", "dB")
    ]
    for name, picture in (
        (f"{n}, {side} px", pixels(p, side)) for side in (64, 128) for n, p in UNSEEN.items()
    ):
        truth, before = decode(vae, latents := encode(vae, picture)), dict(seen)
        result = decode(vae, moved := encode(vae, picture.half()))
        pairs = [(picture.half(), picture), *((seen[n], before[n]) for n in names[:3]), (moved, latents)]
        squares = (moved - latents).square().sum(1).flatten()
        errors = [*(error_of(*pair) for pair in pairs), (squares.topk(3).values.sum() / squares.sum()).item()]
        rows.append((name, *map(percent, [*errors, error_of(result, truth)]), decibels(result, truth)))
    print(text_table(rows))


def with_spike(model: Any, name: str, sample: Any) -> Any:
    """Induced: one output channel of the named layer reaches 300,000."""
    spiked, peaks = copy.deepcopy(model), []
    layer = spiked.get_submodule(name)
    hook = layer.register_forward_hook(
        lambda _, __, out: peaks.append((out[:, 0] if out.ndim == 4 else out[..., 0]).abs().max().item())
    )
    spiked(**sample)
    hook.remove()
    channel = layer.weight[:, 0] if hasattr(layer, "nf") else layer.weight[0]  # GPT-2 stores its transpose
    for tensor in (channel, *([] if layer.bias is None else [layer.bias[:1]])):
        tensor *= 3e5 / max(peaks)
    return spiked


def other_inputs(name: str, seen: dict[str, Any]) -> dict[str, Any]:
    if "pixel_values" in seen:
        processor = transformers.AutoImageProcessor.from_pretrained(nbutils.fetch_model(name))
        return dict(processor(UNSEEN["china"], return_tensors="pt"))
    if "input_features" in seen:  # the same voice, backwards
        return seen | {"input_features": seen["input_features"].flip(-1)}
    return text_inputs(name, SENTENCES[1])


def against_bfloat16(original: Any, repaired: Any, inputs: dict[str, Any]) -> str:
    def run(model: Any) -> torch.Tensor:
        with nbutils.gpu_arithmetic():
            return as_samples(inputs)[0](model, model.dtype)[0]

    ours, rival = (run(cast(*pair)) for pair in ((repaired, torch.float16), (original, torch.bfloat16)))
    truth = run(original)
    return f"{percent(error_of(ours, truth))} on another input (bfloat16: {percent(error_of(rival, truth))})"


def architectures() -> None:
    """A spike goes into each of six neighbouring layers in turn, from the middle of each model."""
    for name in sys.argv[2:] or SPIKED:
        model, source = model_of(name), nbutils.fetch_model(name)
        sample = nbutils.load_model(name, dtype=torch.float32).inputs
        layers = [
            layer
            for layer, module in model.named_modules()
            if getattr(getattr(module, "weight", None), "ndim", 0) > 1 and hasattr(module, "bias")
        ]
        for layer in layers[len(layers) // 2 :][:6]:
            spiked = with_spike(model, layer, sample)
            with tempfile.TemporaryDirectory() as folder:  # from a folder, the repair generates its inputs
                shutil.copytree(
                    source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
                )
                spiked.save_pretrained(folder)
                try:
                    with contextlib.redirect_stdout(io.StringIO()) as summary:
                        repaired = nbutils.repair_float16(folder)
                    proof = against_bfloat16(spiked, repaired, other_inputs(name, sample))
                    outcome = f"repaired; {proof}. {summary.getvalue()}"
                except nbutils.RepairError as error:
                    outcome = f"refused: {' '.join(str(error).splitlines()[:2]).partition('. ')[2]}"
            print(f"{name}, {layer}: {' '.join(outcome.split())}", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    sections = {run.__name__: run for run in (targets, time, large, sensitivity, architectures)}
    if len(sys.argv) < 2 or sys.argv[1] not in sections:
        sys.exit(__doc__)
    sections[sys.argv[1]]()
