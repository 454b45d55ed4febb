"""`repair_overflow`: rescales an OpenVINO model that overflows float16, and checks the result."""

import openvino as ov
from nbutils.errors import RepairError
from nbutils.float16.limits import SAME_FUNCTION
from nbutils.float16.openvino.overflow import report_of, scan
from nbutils.float16.openvino.rescale import CannotRescaleError, rescale
from nbutils.float16.openvino.runtime_info import remove_scale_factor
from nbutils.models.compare import compare_outputs
from nbutils.openvino.models import Inputs, ModelSource, Sample, named_outputs, read_inputs, read_model


def _refusal(cause: object) -> RepairError:
    return RepairError(
        f"cannot repair this model by rescaling: {cause}; "
        "try repair_float16, which has more fixes, or run it with INFERENCE_PRECISION_HINT=f32"
    )


def rescaled(model: ov.Model, samples: list[Sample], keep_state: bool) -> ov.Model | None:
    """None if the model has the headroom already."""
    original = scan(model, samples, keep_state)
    before = report_of(original)
    if (culprit := before.culprit) and culprit.operation == "Parameter":
        raise _refusal(f"input {culprit.name!r} itself reaches {culprit.peak:,.0f}")
    try:
        changed = rescale(original)
    except CannotRescaleError as error:
        raise _refusal(error) from None
    if not changed and not before.hot:
        return None

    repaired = scan(original.model, samples, keep_state)
    if culprit := report_of(repaired).culprit:
        cause = f"{culprit.operation} {culprit.name!r} reaches {culprit.peak:,.0f}, and cannot be scaled"
        raise _refusal(cause)
    new, old = ([named_outputs(model, arrays) for arrays in run.outputs] for run in (repaired, original))
    for name, change in compare_outputs(new, old).items():
        if change > SAME_FUNCTION:
            raise _refusal(f"rescaling changes output {name!r} by {change:.2%}")
    remove_scale_factor(repaired.model)
    return repaired.model


def repair_overflow(model: ModelSource, inputs: Inputs, *, keep_state: bool = False) -> ov.Model:
    """A new model with the same function, whose tensors stay within an eighth of float16's range.

    Give it a few inputs that differ. A model that already has that headroom comes back as an
    unchanged copy. Raises `RepairError` rather than return a model that overflows on `inputs`.
    """
    model = read_model(model)
    return rescaled(model, read_inputs(model, inputs), keep_state) or model.clone()
