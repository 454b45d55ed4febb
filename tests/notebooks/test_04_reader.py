"""Notebook 04 in a reader's hands: wrong names, changed picks and cells run twice, in one kernel."""

import transformers

from tests.notebooks.reader import Reader

BY_NAME = "329d8713"
SMALL = {"embed_dim": 8, "depths": [2], "num_heads": [1]}
LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
AS_ON_A_GAUDI = f"""
pretrained = transformers.SwinForImageClassification(transformers.SwinConfig(**{SMALL}))
weights, counter = "a small Swin", itertools.count(0, 7)
nbutils.compilations = lambda device: next(counter)
"""
MISTAKES = {
    "microsoft/resnet-5O": "resnet-5O is not",
    "sound": "takes input_values",
    "empty": "no config",
    "vae": "it is a diffusers model",
    "short": "short fails on the generated inputs",
}


def save_models(folder):
    for name, config in {
        "swinv2": transformers.Swinv2Config(image_size=56, **SMALL),  # with no preprocessor config
        "text": transformers.BertConfig(vocab_size=30, **LAYER),
        "sound": transformers.ASTConfig(max_length=32, num_mel_bins=16, **LAYER),
        "short": transformers.BertConfig(vocab_size=30, max_position_embeddings=4, **LAYER),
    }.items():
        transformers.AutoModel.from_config(config).save_pretrained(folder / name)
    for name in ("empty", "vae"):
        (folder / name).mkdir()
    (folder / "vae" / "config.json").write_text('{"_class_name": "AutoencoderKL"}')


def try_names(reader):
    def auditing(name):
        reader.pick("vision_model", name)
        return reader.run(BY_NAME)

    swinv2 = auditing("swinv2").text
    before, after = swinv2.split("Patched:")
    assert "a Swinv2Model" in before and "1 upload " in before and "0 uploads" in after
    assert reader.run(BY_NAME).text == swinv2
    text = auditing(" text ").text
    assert text.startswith("text, a BertModel, on input_ids") and "in one forward pass" in text
    for name, cause in MISTAKES.items():
        answer = auditing(name)
        assert cause in answer.refusal and "\n" not in answer.refusal and not answer.text


def try_own_batches(reader):
    for batches, cause in {"[{'token': 0, 'lengths': 0}]": "'tokens'", "[torch.ones(2)]": "Tensor"}.items():
        reader.execute(f"my_batches = {batches}")
        refusal = reader.run("cell-30").refusal
        assert "takes tokens, lengths" in refusal and cause in refusal
    reader.execute("my_model = torch.nn.Linear(4, 1)")
    reader.execute("my_batches = ({'input': torch.ones(rows, 4)} for rows in (3, 2, 2))")
    assert all("the batch size of an input: 2, 3" in reader.run("cell-30").text for _ in range(2))
    reader.execute("my_batches = torch.utils.data.DataLoader([(torch.ones(4), 0)] * 3, 2)")
    assert "run=" in reader.run("cell-30").refusal
    reader.execute("my_run = lambda model, batch: model(batch[0])")
    assert "drop the short batch" in reader.run("cell-30").text


def try_a_wrong_script(reader):
    reader.pick("script", ' "absent.py" ')
    assert reader.run("own-script").refusal.startswith("the script 'absent.py' does not exist")


def try_the_fine_tune_again_with_habanas_count(reader):
    reader.execute(AS_ON_A_GAUDI)
    table = reader.run(*(cell.id for cell in reader.cells if cell.id.startswith("tune-"))).text
    counts = [line.split()[-8:] for line in table.splitlines() if "Habana compiled" in line]
    assert counts == [["7"] * 8] * 2 and "needs a Gaudi" not in table


def try_a_changed_device(reader):
    reader.pick_another_card()
    for cell in ("cell-14", "cell-27", "tune-sync", "tune-steady"):
        assert "'cpu' to 'cuda:7': run the cells from 'Choose'" in reader.run(cell).refusal
    reader.pick("torch_device", "cpu")
    assert reader.run("cell-3", "cell-27").text.startswith("On cpu (")


def test_a_reader_gets_the_right_result_or_a_short_message(tmp_path):
    save_models(tmp_path)
    with Reader("04", tmp_path) as reader:
        answers = reader.run_all()
        assert "needs a Gaudi" in answers["tune-table"].text
        assert "train.py:13" in answers["own-script"].text and "every 10th step" in answers["own-script"].text
        try_a_wrong_script(reader)
        try_names(reader)
        try_own_batches(reader)
        try_the_fine_tune_again_with_habanas_count(reader)
        try_a_changed_device(reader)
