"""A task that cannot be solved without looking: which colour is the shape? Run this file to write its data.

python examples/colours.py FOLDER

Every prompt has the same text, and each colour is the answer equally often, so a policy that cannot see scores 1/3.
The folder also gets the config of a tiny Qwen3.5 with a vision tower, for `lockstep synth`.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from lockstep import Sample

QUESTION = "Colour?<image>"
COLOURS = {"r": (220, 40, 40), "g": (40, 180, 60), "b": (40, 70, 220)}  # by the letter that names each
SIZES = [(96, 96), (128, 96), (96, 128), (128, 128)]
NUM_ROWS = {"train": 960, "test": 150}
HIDDEN = 128
MODEL = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_text",
        "vocab_size": 264,
        "hidden_size": HIDDEN,
        "intermediate_size": 2 * HIDDEN,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
        "num_position_embeddings": 16,
    },
}


def reward(sample: Sample) -> float:
    """The response is one token, with no room for a stop token, so the built-in rewards would take it as cut off."""
    return float(sample.response == sample.label)


def draw(colour: tuple[int, ...], generator: random.Random) -> Image.Image:
    """Draw a rectangle or an ellipse, of about that colour, somewhere on grey."""
    width, height = generator.choice(SIZES)
    image = Image.new("RGB", (width, height), (generator.randint(100, 156),) * 3)
    left, top = (generator.randrange(side // 3) for side in (width, height))
    box = (left, top, left + 2 * width // 3, top + 2 * height // 3)
    shade = tuple(value + generator.randint(-25, 25) for value in colour)
    canvas = ImageDraw.Draw(image)
    shape = canvas.rectangle if generator.random() < 0.5 else canvas.ellipse
    shape(box, fill=shade)
    return image


def write_task(folder: Path) -> None:
    generator = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, num_rows in NUM_ROWS.items():
        rows = []
        for index, label in enumerate(list(COLOURS) * (num_rows // len(COLOURS))):
            path = f"images/{split}-{index}.png"
            draw(COLOURS[label], generator).save(folder / path)
            rows.append(json.dumps({"prompt": QUESTION, "images": [path], "label": label}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(rows))
    (folder / "config.json").write_text(json.dumps(MODEL, indent=2) + "\n")


if __name__ == "__main__":
    write_task(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
