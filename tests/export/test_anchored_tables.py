"""A table of 4,096 rows or more has anchors, which every reader of it must add."""

import numpy as np
import onnxruntime as ort
import pytest
import torch

from export.calibration.layerwise import StoredModel
from export.genai.session import Reader
from export.pipeline.source import Source
from runtime.bundle import Bundle
from runtime.bundle.weights import ANCHORS, OUTPUT, Table
from tests.checkpoints import llama, mean_kl, reference, save_random
from tests.programs import logits_in_calls, open_program, random_tokens

TOKENS = random_tokens(24, below=4200)


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def checkpoint(request, tmp_path_factory):
    config = llama(num_hidden_layers=1, hidden_size=72, head_dim=16, vocab_size=4300, tie_word_embeddings=request.param)
    return save_random(config, tmp_path_factory.mktemp("anchored"), words=4000)


@pytest.fixture(scope="module")
def stored(checkpoint, make_bundle):
    bundle = Bundle.open(make_bundle(checkpoint, "rtn"))
    assert ANCHORS in bundle.manifest.matrices
    return StoredModel(Source.open(checkpoint).definition, torch.device("cpu"), bundle)


def stored_logits(stored):
    logits = stored.logits(*stored.last_states([torch.tensor(TOKENS)], ""))
    return logits[:, : stored.bundle.manifest.vocabulary]


def test_the_stored_model_is_near_transformers(checkpoint, stored):
    found = stored_logits(stored)
    assert mean_kl(reference(checkpoint)(TOKENS)[:, : found.shape[1]], found) < 0.05


@pytest.mark.parametrize("program", ["cpu-plain", "dml-plain", "webgpu"])
def test_each_provider_computes_the_stored_model(stored, program):
    decoder = open_program(stored.bundle.folder, program, 64, provider="cpu", fast=True)
    expected, found = stored_logits(stored), logits_in_calls(decoder, TOKENS, [20, 1, 3])
    assert mean_kl(expected, found[:, : expected.shape[1]]) < 1e-4


def test_the_genai_format_does_too(checkpoint, stored, make_bundle):
    reader = Reader(ort.InferenceSession(make_bundle(checkpoint, "rtn", "genai") / "model.onnx"))
    assert mean_kl(stored_logits(stored), reader.read(np.array(TOKENS))) < 1e-3


def test_the_host_reads_the_same_rows(stored):
    Table(stored.bundle, OUTPUT).fill(rows := np.empty((len(TOKENS), 72), np.float32), TOKENS)
    np.testing.assert_array_equal(rows, stored.table(torch.tensor(TOKENS)))
