"""JupyterLab's hook before a save. A saved widget is a dead reference, so it becomes its values as text."""

from collections.abc import Iterator
from typing import Any

WIDGET = "application/vnd.jupyter.widget-view+json"
_STATE = "application/vnd.jupyter.widget-state+json"
# The browser leaves out a value that is its model's default.
_DEFAULTS = {
    "Checkbox": False,
    "IntText": 0,
    "IntSlider": 0,
    "FloatText": 0.0,
    "FloatSlider": 0.0,
    "Text": "",
    "Textarea": "",
}


def _picks(models: dict[str, Any], model_id: str) -> Iterator[str]:
    model = models.get(model_id.removeprefix("IPY_MODEL_"), {})
    state, kind = model.get("state", {}), model.get("model_name", "").removesuffix("Model")
    for child in state.get("children", []):
        yield from _picks(models, child)
    if kind == "Dropdown" and state.get("index") is not None:
        yield f"{state.get('description')}: {state['_options_labels'][state['index']]}"
    elif kind in _DEFAULTS:
        yield f"{state.get('description')}: {state.get('value', _DEFAULTS[kind])}"


def widgets_as_text(model: dict[str, Any], **_: Any) -> None:
    """The values come from the widgets' state, which lab_settings/overrides.json has the browser send."""
    if model.get("type") != "notebook" or not model.get("content"):
        return
    notebook = model["content"]
    models = notebook["metadata"].pop("widgets", {}).get(_STATE, {}).get("state", {})
    for cell in notebook["cells"]:
        for output in [output for output in cell.get("outputs", []) if WIDGET in output.get("data", {})]:
            data = output["data"]
            data["text/plain"] = "\n".join(_picks(models, data.pop(WIDGET)["model_id"]))
            if not any(data.values()):  # a progress bar
                cell["outputs"].remove(output)
