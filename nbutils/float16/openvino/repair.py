"""Makes a graph right in float16 with the cheapest fix: rescaling, stable forms, or float32 nodes."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.errors import RepairError
from nbutils.float16.limits import SMALLEST_NORMAL
from nbutils.float16.openvino.check import check_model
from nbutils.float16.openvino.fused_ops import PRODUCTS
from nbutils.float16.openvino.overflow import module_of
from nbutils.float16.openvino.plugin import HELPER, plan
from nbutils.float16.openvino.repair_overflow import rescaled
from nbutils.float16.openvino.runtime_info import keep_in_float32, remove_scale_factor, stored_scale_factor
from nbutils.float16.options import Options
from nbutils.float16.report import Cause, Repair
from nbutils.openvino.graph import constant_keys, is_float, key, kind, private_copy, sources, users
from nbutils.openvino.models import Sample
from nbutils.report import listed

_TRIED_NODES = 30_000  # a search for fewer float32 nodes stops when it has run about this many
_FEWEST_TRIES = 6


def _stable_soft_plus(node: ov.Node) -> ov.Node:
    x = node.input_value(0)
    return ops.add(ops.relu(x), ops.softplus(ops.negative(ops.abs(x))))


def _stable_log_softmax(node: ov.Node) -> ov.Node | None:
    """The largest probability never underflows, and the others follow from it by subtraction."""
    softmax = node if kind(node) == "LogSoftmax" else sources(node)[0]
    if kind(softmax) not in ("LogSoftmax", "Softmax"):
        return None
    x, axis = softmax.input_value(0), softmax.get_attributes()["axis"]
    largest, likeliest = (ops.reduce_max(y, np.array([axis]), True) for y in (x, ops.softmax(x, axis)))
    return ops.add(ops.subtract(x, largest), ops.log(likeliest))


def _stable_norm(node: ov.Node) -> ov.Node | None:
    """A norm that has no kernel is computed in float32 once its epsilon is small, so both are scaled down."""
    attributes = node.get_attributes()
    if (
        attributes["eps"] <= SMALLEST_NORMAL
        or not attributes.get("normalize_variance", True)
        or not sources(node)[1:]
    ):
        return None
    degree, mode = 1 if attributes["eps_mode"] == "OUTSIDE_SQRT" else 2, attributes["eps_mode"].lower()
    factor = 2.0 ** -math.ceil(math.log2(attributes["eps"] / SMALLEST_NORMAL) / degree)
    x, axes = node.input_values()
    x, eps = ops.multiply(x, ops.constant(factor, x.element_type)), attributes["eps"] * factor**degree
    return ops.mvn(x, axes, True, eps, mode)


_STABLE_FORMS: dict[str, Callable[[ov.Node], ov.Node | None]] = {
    "SoftPlus": _stable_soft_plus,
    "LogSoftmax": _stable_log_softmax,
    "Log": _stable_log_softmax,
    "MVN": _stable_norm,
}


def _listed(nodes: list[ov.Node]) -> str:
    places = [f"{kind(n)} in {m}" if (m := module_of(n.friendly_name)) else n.friendly_name for n in nodes]
    return listed(places, 4)


class _Repairer:
    def __init__(self, samples: list[Sample], options: Options) -> None:
        self.samples, self.options, self.tolerance = samples, options, options.tolerance

    def checked(self, model: ov.Model, *changes: str) -> Repair:
        return Repair(model, check_model(model, self.samples, self.options, other_roundings=False), changes)

    def rescale(self, before: Repair) -> Repair:
        """A model that is right gains headroom from it, too."""
        kinds = [cause.kind for cause in before.verdict.causes]
        if kinds and "overflow" not in kinds:
            return before
        try:
            model = rescaled(before.model, self.samples, self.options.keep_state)
        except RepairError:
            return before
        if model is None:
            return before
        after = self.checked(model, *before.changes, "stored its large tensors divided by powers of two")
        is_better = [cause.kind for cause in after.verdict.causes].count("overflow") < kinds.count("overflow")
        return after if after.verdict.ok or is_better else before

    def stabilize(self, before: Repair, causes: list[Cause]) -> Repair:
        model, changed = private_copy(before.model), []
        # Every node of a failing kind: its counterpart in the next layer fails on the next input.
        failing = {cause.operation for cause in causes if cause.kind != "rounding"}
        for node in model.get_ordered_ops():
            if kind(node) in failing & {*_STABLE_FORMS} and (stable := _STABLE_FORMS[kind(node)](node)):
                stable.friendly_name = node.friendly_name
                ov.utils.replace_node(node, stable)
                changed.append(node)
        if not changed:
            return before
        return self.checked(private_copy(model), *before.changes, f"gave a stable form to {_listed(changed)}")

    def marked(self, before: Repair, names: set[str]) -> Repair:
        model = before.model.clone()
        for node in model.get_ops():
            if node.friendly_name in names:
                keep_in_float32(node)
        return self.checked(model, *before.changes)

    def add_float32_nodes(self, before: Repair) -> Repair:
        """Keeps a growing region around the causes in float32, and then removes the nodes not needed."""
        if before.verdict.ok:
            return before
        constants = constant_keys(before.model)
        nodes = {
            node.friendly_name: node
            for node in before.model.get_ordered_ops()
            if key(node.output(0)) not in constants
        }
        best, names, distance = before, set[str](), 0
        while best.verdict.relative_error > self.tolerance / 2 or not best.verdict.ok:
            wider = names | {cause.name.partition(HELPER)[0] for cause in best.verdict.causes}
            for _ in range(distance):
                around = (sources(nodes[name]) + users(nodes[name]) for name in wider & {*nodes})
                wider = wider | {node.friendly_name for group in around for node in group} & {*nodes}
            distance = 2 * distance or 1
            if wider == names and distance > 2:
                break
            trial = self.marked(before, wider)
            if best.verdict.ok and not trial.verdict.relative_error < best.verdict.relative_error / 2:
                break
            best, names = trial, wider
        if not best.verdict.ok:
            return best
        best = self.prune_float32(before, best, [node for name, node in nodes.items() if name in names])
        added = plan(best.model).float32 - plan(before.model).float32
        floats = {name: node for name, node in nodes.items() if is_float(node.output(0))}
        kept = [node for name, node in floats.items() if name in added and kind(node) != "Parameter"]
        change = f"kept {len(kept)} of {len(floats)} nodes in float32 ({_listed(kept)})"
        return Repair(best.model, best.verdict, (*before.changes, change))

    def prune_float32(self, before: Repair, best: Repair, nodes: list[ov.Node]) -> Repair:
        """Tries to do without half of the nodes, then a quarter, and so on. The costly ones go first."""
        allowed = min(self.tolerance, max(self.tolerance / 4, 1.2 * best.verdict.relative_error))
        roles: dict[str, set[str]] = {}  # a node and its counterparts in the other layers go together
        for node in sorted(nodes, key=lambda node: kind(node) not in PRODUCTS):
            module, name = module_of(node.friendly_name), node.friendly_name
            roles.setdefault(name.replace(module, re.sub(r"\d+", "", module)), set()).add(name)
        groups, tries = list(roles.values()), max(_FEWEST_TRIES, _TRIED_NODES // len(best.verdict.trace))
        size = len(groups)
        while size > 1 and tries:
            size, start = (size + 1) // 2, 0
            while start < len(groups) and tries:
                rest, tries = groups[:start] + groups[start + size :], tries - 1
                trial = self.marked(before, set().union(*rest))
                if trial.verdict.relative_error <= allowed:
                    best, groups = trial, rest
                else:
                    start += size
        return best


def _repair_on(model: ov.Model, samples: list[Sample], options: Options) -> Repair:
    repairer = _Repairer(samples, options)
    best = repairer.checked(private_copy(model))
    if not best.verdict.ok and stored_scale_factor(model):
        remove_scale_factor(best.model)  # its scaling would pull float32 nodes back into float16
        best = repairer.checked(best.model, "removed the stored scale factor")
    best = repairer.rescale(best)
    stable = repairer.stabilize(best, best.verdict.causes)
    best = repairer.add_float32_nodes(stable)
    # float32 can uncover a fault that needs a stable form.
    if (again := repairer.stabilize(stable, best.verdict.causes)) is not stable:
        best = repairer.add_float32_nodes(again)
    if not best.verdict.ok:
        causes, advice = best.verdict.causes, "compile it with INFERENCE_PRECISION_HINT=f32"
        if any(cause.kind == "plugin" for cause in causes):
            advice = "run it on the CPU"
        where = "".join(f", because of {c.operation} {c.name!r} ({c.kind}): {c.detail}" for c in causes[:1])
        raise RepairError(f"cannot repair this model. What is left: {best.verdict.result}{where}; {advice}")
    return best


def repair_model(model: ov.Model, samples: list[Sample], options: Options, held_back: int) -> Repair:
    """If the held-back samples or other roundings fail, it tries again with all samples and a margin."""

    def verified(repair: Repair) -> Repair:
        return replace(repair, verdict=check_model(repair.model, samples, options))

    first = verified(_repair_on(model, samples[: len(samples) - held_back], options))
    if first.verdict.ok:
        return first
    with suppress(RepairError):
        return verified(_repair_on(model, samples, replace(options, tolerance=options.tolerance / 2)))
    return first if first.verdict.is_within else verified(_repair_on(model, samples, options))
