"""Reads and writes an OpenVINO model's runtime info: its scale factor, and the nodes kept in float32."""

import functools

import openvino as ov
from nbutils.openvino.devices import core
from nbutils.openvino.graph import kind

SCALE_FACTOR_KEY = ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"]
_MARKED_XML = b"""<net name="" version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="precise" version="0"/></rt_info>
<output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


@functools.cache
def _mark() -> tuple[str, ov.OVAny, ov.Model]:
    """Python cannot make the attribute, but it can copy one that was read from XML."""
    model = core().read_model(_MARKED_XML)
    [(name, value)] = model.get_parameters()[0].rt_info.items()
    return name, value, model


def keep_in_float32(node: ov.Node) -> None:
    name, value, _ = _mark()
    node.set_rt_info(value, name)


def stored_scale_factor(model: ov.Model) -> float | None:
    factor = model.has_rt_info(SCALE_FACTOR_KEY) and float(model.get_rt_info(SCALE_FACTOR_KEY).astype(str))
    return factor if factor > 0 else None


def remove_scale_factor(model: ov.Model) -> None:
    if model.has_rt_info(SCALE_FACTOR_KEY):
        section, factor = SCALE_FACTOR_KEY
        others = model.get_rt_info(section).astype(dict)
        del others[factor]
        del model.get_rt_info()[section]
        for name, value in others.items():
            model.set_rt_info(value, [section, name])


def has_cache(model: ov.Model) -> bool:
    """The plugin ignores the stored scale factor of such a language model."""
    return any(kind(sink.input_value(0).node) == "Concat" for sink in model.get_sinks())


def is_marked(node: ov.Node) -> bool:
    return _mark()[0] in node.rt_info
