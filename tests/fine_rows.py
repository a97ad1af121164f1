"""A bundle in which every layer's matrices have fine rows, whatever a measure of sensitivity would choose."""

from dataclasses import replace
from random import Random

import torch

from export.build import build
from export.calibration.layerwise import StoredModel
from export.calibration.planner import Planner
from export.graphs.targets import TARGETS
from export.pipeline.source import Source
from tests.programs import random_tokens

TOKENS, CALLS = random_tokens(46), [20, 1, 1, 3, 20, 1]


def build_with_fine_rows(checkpoint, folder, monkeypatch, **options):
    """Returns the bundle, and PyTorch's logits from its stored weights. DirectML's products come in slabs."""

    def formats(planner, tokens, workspace):
        rows = {name: range(rows) for name, (rows, _) in planner.shapes.matrices.items() if name.startswith("layers.")}
        picks = {name: tuple(Random(name).sample(each, max(16, len(each) // 32 * 16))) for name, each in rows.items()}
        return {name: replace(form, fine_rows=picks.get(name, ())) for name, form in planner.uniform.items()}

    monkeypatch.setattr(Planner, "formats", formats)
    monkeypatch.setitem(TARGETS, "dml", replace(TARGETS["dml"], slab=100 * 64))
    bundle = build(checkpoint, folder, olive=False, check=False, **options)
    stored = StoredModel(Source.open(checkpoint).definition, torch.device("cpu"), bundle)
    return bundle, stored.logits(*stored.last_states([torch.tensor(TOKENS)], ""))
