import json


def peft_result(name="lora/tiny", *, seed=0, old=False, accelerator="Card A", last=None, **train_info):
    """A small file of PEFT's shape, from before or after it renamed cuda to accelerator."""
    prefix = "cuda" if old else "accelerator"
    return {
        "run_info": {
            "created_at": "2026-01-02T03:04:05+00:00",
            "total_time": 12.5,
            "experiment_name": name,
            "train_config": {"model_id": "org/tiny", "seed": seed, "optimizer_kwargs": {"lr": 0.001}},
            "peft_config": {
                "peft_type": "LORA",
                "r": 8,
                "target_modules": ["q", "v"][:: -1 if seed % 2 else 1],
            },
            "error_msg": "",
        },
        "train_info": {
            f"{prefix}_memory_max": 3_000_000_000,
            f"{prefix}_memory_reserved_avg": 1_000_000_000,
            f"{prefix}_memory_reserved_99th": 2_000_000_000,
            "train_time": 10.0,
            "file_size": 4096,
            "status": "success",
            "metrics": [
                {"step": 1, "valid accuracy": 0.25, "train loss": 2.0, "train time": 1.0, "tokens / sec": 9},
                {"step": 2, "train loss": 1.0, **(last or {"test accuracy": 0.5})},
            ],
            **train_info,
        },
        "meta_info": {
            "dataset_info": {"sums": {"sha": None}},
            "system_info": {"gpu" if old else "accelerator": accelerator},
        },
    }


def write(folder, *records):
    folder.mkdir(parents=True, exist_ok=True)
    for number, record in enumerate(records):
        (folder / f"{number}.json").write_text(json.dumps(record))
    return folder


def peft_checkout(folder):
    """Two tasks' results among the other JSON files of PEFT's repository."""
    maths = [
        peft_result(name, old=name == "ia3", last={"test accuracy": score}, file_size=size)
        for name, score, size in (("lora", 0.5, 4e6), ("ia3", 0.3, 1e6), ("oft", 0.4, 9e6))
    ]
    pictures = [peft_result(name, last={"test dino_similarity": 0.7}) for name in ("lora", "boft")]
    for record in pictures:
        record["run_info"]["train_config"]["dataset_id"] = "cats"
    for name, records in (("maths", maths), ("pictures", pictures)):
        task = folder / "method_comparison" / name
        for part in ("results", "results/.ipynb_checkpoints", "temporary_results"):
            write(task / part, *records)
        write(task / "experiments" / "lora", {"r": 8})
        (task / "default_training_params.json").write_text("{}")
    write(folder / "method_comparison" / "generation" / "configs", ["a prompt"])
    write(folder / "examples", {"lr": 1})
    return folder
