"""Trainer, Accelerate and a diffusers pipeline choose the stand-in by themselves."""

import pytest
import safetensors.torch

from tests.audit.script.scripts import at, found

pytestmark = pytest.mark.slow

TRAINER = """
import torch, transformers as t
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=8)
config = t.MixtralConfig(vocab_size=9, tie_word_embeddings=True, **sizes)
t.MixtralForCausalLM(config).save_pretrained("model")
model = t.AutoModelForCausalLM.from_pretrained("model", device_map="cuda")
class Watch(t.TrainerCallback):
    def on_step_end(self, *args, model, **kwargs):
        model.lm_head.weight.norm().item()
options = dict(logging_steps=5, save_steps=8, gradient_accumulation_steps=2, gradient_checkpointing=True)
arguments = t.TrainingArguments("out", per_device_train_batch_size=2, bf16=True, **options)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (99, 6))]
t.Trainer(model, arguments, train_dataset=data, callbacks=[Watch()]).train()
"""


def test_a_trainer_with_its_callbacks_logging_and_checkpoints(audit, tmp_path):
    report = audit(TRAINER, steps=11)
    rates = {(one.location, one.rate) for one in report.findings}
    assert (at(TRAINER, ".norm()"), "1 per step") in rates
    assert (at(TRAINER, ".train()"), "0.2 per step (every 5th step)") in rates
    assert any("logging_nan_inf_filter" in one.library_source and one.steps == 11 for one in report.findings)
    assert not any("data.to(" in one.library_source or one.kind == "recompilation" for one in report.findings)
    first, saved = (
        safetensors.torch.load_file(tmp_path / f / "model.safetensors") for f in ("model", "out/checkpoint-8")
    )
    assert first.keys() == saved.keys() and all(0 <= (first[k] - saved[k]).abs().max() < 1e-3 for k in first)


def test_accelerate(audit):
    script = """
    import accelerate, torch
    accelerator = accelerate.Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model, loader = torch.nn.Linear(8, 1), torch.utils.data.DataLoader(torch.randn(200, 8), 4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(x).mean())
            optimizer.step(), optimizer.zero_grad()
        accelerator.gather(loss).item()
    """
    assert found(audit(script, steps=4)) == [("sync", at(script, ".item"), 2)]


PIPELINE = """
import diffusers as d, torch
blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[8])
unet = d.UNet2DModel(8, norm_num_groups=2, layers_per_block=1, **blocks)
pipeline = d.DDPMPipeline(unet, d.{}()).to("cuda")
pipeline.scheduler.set_timesteps(10, device="cuda")
x = torch.randn(1, 3, 8, 8, device="cuda")
with torch.no_grad():
    for t in pipeline.scheduler.timesteps:
        noise = unet(pipeline.scheduler.scale_model_input(x, t), t).sample
        x = pipeline.scheduler.step(noise, t, x).prev_sample
x.cpu()
"""


def test_a_sampling_loop_and_its_cure(audit):
    report = audit(PIPELINE.format("DDIMScheduler"))
    assert (report.step, report.steps) == ("UNet2DModel", 9) and len(report.findings) >= 2
    for finding in report.findings:
        assert (finding.kind, finding.location, finding.steps) == ("sync", at(PIPELINE, ".step("), 9)
        assert finding.library_location.startswith("diffusers/schedulers/") and "Euler" in finding.cure
    assert audit(PIPELINE.format("EulerDiscreteScheduler")).ok
