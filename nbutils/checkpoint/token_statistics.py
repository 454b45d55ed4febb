"""Compares two models' predictions of tokens: KL divergence, top tokens, and the loss on the text."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_CHUNK = 2**19  # logits


def token_sums(
    actual: np.ndarray,
    expected: np.ndarray,
    inputs: Mapping[str, np.ndarray],
    image_token: int | None,
    predicts_next: bool,
) -> dict[str, float]:
    """Sums over the positions that hold text. Empty unless there are logits for each token of `inputs`."""
    side = "decoder_" if "decoder_input_ids" in inputs else ""
    ids, mask = inputs.get(f"{side}input_ids"), inputs.get(f"{side}attention_mask")
    if ids is None or ids.ndim != 2 or expected.shape[:-1] != ids.shape:
        return {}
    is_text = (ids != image_token) & (mask != 0 if mask is not None and mask.shape == ids.shape else True)
    targets = np.full(ids.shape, -1)
    targets[:, :-1] = np.where(is_text & (ids < expected.shape[-1]) & predicts_next, ids, -1)[:, 1:]
    rows, columns = is_text.nonzero()
    sums: Any = Counter()
    for start in range(0, len(rows), step := max(1, _CHUNK // expected.shape[-1])):
        at = rows[start : start + step], columns[start : start + step]
        ours, theirs = torch.from_numpy(actual[at]), torch.from_numpy(expected[at])
        log_q, log_p, target = ours.log_softmax(1), theirs.log_softmax(1), torch.from_numpy(targets[at])
        possible, known = theirs > -1e30, target >= 0  # some models mask tokens
        terms = {
            "kl": (log_p.exp() * (log_p - log_q)).where(possible, 0),
            "same": ours.argmax(1) == theirs.argmax(1),
            "squared_error": (ours - theirs).where(possible, 0).square(),
            "squared_size": theirs.where(possible, 0).square(),
            "original_loss": -log_p[known, target[known]],
            "quantized_loss": -log_q[known, target[known]],
            "targets": known,
        }
        sums.update({name: term.sum().item() for name, term in terms.items()}, tokens=len(target))
    return {name: math.inf if math.isnan(total) else total for name, total in sums.items()}
