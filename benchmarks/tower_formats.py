"""What rounding costs a trained vision transformer: python -m benchmarks.tower_formats MODEL PICTURE...

It prints the mean relative error of the patches' outputs. MODEL stands in for Qwen's own tower.
"""

import argparse
import copy

import torch
import transformers
from PIL import Image

from quantize.formats import Format
from quantize.rounding import round_to_nearest
from quantize.trials import token_errors

FORMATS = Format(4, 32, zeros=True), Format(4, 16, zeros=True), Format(8, 128, zeros=False), Format(8, 32, zeros=False)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("pictures", metavar="PICTURE", nargs="+")
    options = parser.parse_args()
    model = transformers.AutoModel.from_pretrained(options.model)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    inputs = processor([Image.open(file).convert("RGB") for file in options.pictures], return_tensors="pt")
    expected = model(**inputs).last_hidden_state
    for form in FORMATS:
        rounded = copy.deepcopy(model)
        for layer in rounded.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(round_to_nearest(layer.weight, form).dequantize())
        print(f"{form}: {token_errors(rounded(**inputs).last_hidden_state, expected).mean():.1%}")


if __name__ == "__main__":
    main()
