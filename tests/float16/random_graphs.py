"""Seeded random graphs of the operations that go wrong in float16, at sizes on both sides of its range."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.float16.openvino.runtime_info import SCALE_FACTOR_KEY

from tests.helpers import rms_norm

LAST, WIDTH = np.array([-1]), 32
number = np.float32


def linear(x, rng, gain=1):
    return ops.matmul(x, number(rng.normal(0, gain / WIDTH**0.5, (WIDTH, WIDTH))), False, False)


def epsilon(rng):
    return number(rng.choice([1e-12, 1e-6, 1e-3]))


def over_tokens(x, _, rng, __):
    mean = ops.reduce_mean(ops.multiply(x, x), np.array([1]), True)
    return ops.divide(x, ops.sqrt(ops.add(mean, epsilon(rng))))


def attention(x, other, rng, _):
    scores = ops.multiply(ops.matmul(x, other, False, True), number(WIDTH**-0.5))
    mask = number(np.triu(np.full((8, 8), rng.choice([-1e4, -3e38])), 1))
    return ops.matmul(ops.softmax(ops.add(scores, mask), -1), x, False, False)


# Each takes the latest tensor, an earlier one, a random generator and a gain. All are [1, 8, WIDTH].
STEPS = [
    lambda x, _, rng, gain: linear(x, rng, gain),
    lambda x, _, rng, gain: ops.add(linear(x, rng), number(rng.normal(0, gain, (1, 1, WIDTH)))),
    lambda x, _, rng, gain: ops.multiply(x, number(gain)),
    lambda x, _, rng, gain: ops.divide(x, number(gain)),
    lambda x, _, rng, gain: ops.add(x, number(gain)),
    lambda x, other, *_: ops.add(x, other),
    lambda x, other, *_: ops.multiply(x, other),
    lambda x, other, rng, _: ops.divide(x, ops.add(ops.abs(other), epsilon(rng))),
    lambda x, _, rng, __: ops.log(ops.add(ops.relu(x), epsilon(rng))),
    lambda x, _, rng, __: ops.divide(x, ops.maximum(ops.reduce_l2(x, LAST, True), epsilon(rng))),
    lambda x, _, rng, __: ops.mvn(x, LAST, True, float(epsilon(rng)), "inside_sqrt"),
    lambda x, *_: ops.subtract(x, ops.reduce_mean(x, LAST, True)),
    lambda x, *_: ops.exp(ops.clamp(x, -30, 30)),
    lambda x, *_: ops.sqrt(ops.abs(x)),
    lambda x, *_: ops.power(x, number(2)),
    lambda x, *_: ops.cum_sum(x, np.array(2)),
    lambda x, *_: ops.softmax(x, -1),
    lambda x, *_: ops.log_softmax(x, -1),
    lambda x, *_: ops.gelu(x, "tanh"),
    lambda x, *_: rms_norm(x),
    *(lambda x, *_, f=f: f(x) for f in (ops.softplus, ops.swish, ops.sigmoid, ops.tanh, ops.sin, ops.relu)),
    over_tokens,
    attention,
]


def random_graph(seed):
    """The model and its inputs. A third have a free shape, and a fifth a stamped factor."""
    rng = np.random.default_rng(seed)
    x = ops.parameter([-1 if seed % 3 == 0 else 1, 8, WIDTH], np.float32, name="x")
    tensors = [x, linear(x, rng, rng.choice([1e-3, 1, 1, 30, 1000]))]
    for index in rng.integers(len(STEPS), size=rng.integers(2, 7)):
        other, gain = tensors[rng.integers(len(tensors))], rng.choice([1e-3, 1, 1, 30, 1000])
        tensors.append(STEPS[index](tensors[-1], other, rng, gain))
    model = ov.Model([linear(tensors[-1], rng)], [x])
    if seed % 5 == 0:
        model.set_rt_info("8.0", SCALE_FACTOR_KEY)
    return model, {"x": number(rng.normal(size=(1, 8, WIDTH)))}
