import itertools

import numpy as np

from notebooks.mini_sana import shapes


def read_picture(picture):
    """The nearest colour, and the shape whose outline fits best. No model is involved."""
    pixels = np.asarray(picture, dtype=float)
    ink = np.linalg.norm(pixels - shapes.BACKGROUND, axis=-1) > 100
    colour = min(shapes.COLOURS, key=lambda c: np.linalg.norm(np.median(pixels[ink], 0) - shapes.COLOURS[c]))
    rows, columns = np.nonzero(ink)
    x, y = ((found.min() + found.max() + 1) / 2 for found in (columns, rows))

    def overlap(shape):
        places = itertools.product((y - 4, y - 2, y), range(16, 25))  # a blunt tip lowers the box's centre
        ideals = (np.asarray(shapes.draw("black", shape, x, *place))[..., 0] < 128 for place in places)
        return max((ideal & ink).sum() / (ideal | ink).sum() for ideal in ideals)

    shape = max(shapes.SHAPES, key=overlap)
    return (colour, shape) if overlap(shape) > 0.7 else None
