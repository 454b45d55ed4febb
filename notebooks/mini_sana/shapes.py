"""The mini Sana's world: six colours, four shapes, and the prompts that ask for them."""

import itertools
import random

import numpy as np
from PIL import Image, ImageDraw

SIZE = 64
BACKGROUND = (245, 245, 240)
COLOURS = {
    "red": (215, 40, 40),
    "green": (40, 160, 70),
    "blue": (40, 80, 215),
    "yellow": (240, 205, 30),
    "purple": (140, 55, 180),
    "black": (30, 30, 30),
}
SHAPES = ("circle", "square", "triangle", "cross")
SUBJECTS = list(itertools.product(COLOURS, SHAPES))

# Words that the model learns to pass over, so that a styled or chatty prompt still works.
FILLER = [
    "a",
    "an",
    "the",
    "of",
    "on",
    "in",
    "with",
    "and",
    "one",
    "big",
    "small",
    "simple",
    "nice",
    "plain",
    "draw",
    "picture",
    "image",
    "photo",
    "photograph",
    "painting",
    "watercolour",
    "pencil",
    "sketch",
    "film",
    "still",
    "anime",
    "pixel",
    "art",
    "render",
    "paper",
    "background",
    "light",
    "soft",
    "sharp",
    "focus",
    "natural",
    "flat",
    "bold",
    "fine",
    "lines",
    "detail",
    "texture",
    "studio",
]


def draw(colour: str, shape: str, x: float, y: float, radius: float) -> Image.Image:
    """One shape centred on (x, y), drawn large and then shrunk for smooth edges."""
    zoom = 4
    picture = Image.new("RGB", (SIZE * zoom, SIZE * zoom), BACKGROUND)
    pen, fill = ImageDraw.Draw(picture), COLOURS[colour]
    x, y, r = x * zoom, y * zoom, radius * zoom
    if shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), fill)
    elif shape == "square":
        pen.rectangle((x - r, y - r, x + r, y + r), fill)
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
    else:
        pen.rectangle((x - r, y - r / 3, x + r, y + r / 3), fill)
        pen.rectangle((x - r / 3, y - r, x + r / 3, y + r), fill)
    return picture.reduce(zoom)


def random_picture(colour: str, shape: str, rng: random.Random) -> np.ndarray:
    x, y = (SIZE / 2 + rng.uniform(-1.5, 1.5) for _ in range(2))
    return np.asarray(draw(colour, shape, x, y, radius=rng.uniform(19, 22)))


def random_prompt(colour: str, shape: str, rng: random.Random) -> str:
    before = rng.choice([[], ["a"], ["a"], rng.sample(FILLER, 4)])
    after = rng.sample(FILLER, rng.choice([0, 0, 3, 8]))
    prompt = " ".join([*before, colour, shape]) + (", " + " ".join(after) if after else "")
    return rng.choice([prompt, prompt, prompt + "."])
