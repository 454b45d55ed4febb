"""Compares pictures: computes their PSNR, and shows them side by side."""

import math
from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from nbutils.errors import InputError
from PIL.Image import Image


def psnr(picture: Image, reference: Image) -> float:
    """Peak signal-to-noise ratio of two 8-bit pictures, in dB. Equal pictures give infinity."""
    if picture.size != reference.size:
        raise InputError(f"the pictures differ in size: {picture.size} and {reference.size}")
    ours, theirs = (np.asarray(image.convert("RGB"), dtype=np.float64) for image in (picture, reference))
    error = np.mean((ours - theirs) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def show_pictures(pictures: Mapping[str, Image], title: str = "") -> None:
    """Draws the pictures in a row, with each one's PSNR against the first."""
    if not pictures:
        raise InputError("pictures is empty; give a dict of pictures by caption")
    figure, axes = plt.subplots(
        1, len(pictures), figsize=(2.8 * len(pictures), 3.5), squeeze=False, layout="constrained"
    )
    reference = next(iter(pictures.values()))
    for index, (caption, picture) in enumerate(pictures.items()):
        score = psnr(picture, reference)
        below = "reference" if index == 0 else "identical" if math.isinf(score) else f"PSNR {score:.0f} dB"
        axes[0, index].imshow(picture)
        axes[0, index].set(xticks=[], yticks=[], xlabel=below)
        axes[0, index].set_title(caption, fontsize=10, parse_math=False)
    figure.suptitle(title, parse_math=False)
    plt.show()
