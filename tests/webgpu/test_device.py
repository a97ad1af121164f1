"""What is particular to WebGPU at run time: leaps, candidates, memory and the software adapter."""

import numpy as np
import psutil
import pytest

from runtime import DeltaportError, Model
from runtime.engine.graphs import Inputs
from runtime.engine.scores import NotFinite
from runtime.generation.sampling import Sampling
from runtime.providers.adapters import list_adapters
from tests.checkpoints import llama, mean_kl, qwen, save_random
from tests.programs import check_leaps, logits_in_calls, open_program, random_tokens

GREEDY = Sampling(temperature=0)


@pytest.mark.parametrize("program", ["webgpu-fused", "webgpu"])
def test_leaps_change_no_token(random_bundle, program, monkeypatch):
    check_leaps(random_bundle, program, monkeypatch)


@pytest.fixture(scope="module")
def many_tokens(make_bundle, tmp_path_factory):
    """So many that the candidates are found in three rounds."""
    folder = save_random(llama(num_hidden_layers=1, vocab_size=40_000), tmp_path_factory.mktemp("many"), words=39_000)
    return make_bundle(folder, "rtn")


def test_candidates_are_the_largest_logits_of_a_large_vocabulary(many_tokens):
    decoder = open_program(many_tokens, "webgpu", 64)
    for scores in decoder.runner.read(decoder.sequence, [5, 6, 7]).all_scores():
        ids, values = scores.best(128)
        logits = scores.fetch()[: scores.vocabulary]
        np.testing.assert_array_equal(values, np.sort(logits)[::-1][:128])
        np.testing.assert_array_equal(logits[ids], values)


@pytest.mark.parametrize(("shape", "dtype"), [((1,), "int32"), ((1, 6), "float32"), ((3, 6), "float32")])
def test_a_few_whole_numbers_are_written_without_an_upload(random_bundle, monkeypatch, shape, dtype):
    device = open_program(random_bundle, "webgpu", 64).runner.device
    buffer, random = device.allocate(np.zeros(shape, dtype)), np.random.default_rng(0)
    for numbers in (np.full(shape, 2**22), np.zeros(shape, int), *random.integers(0, 2**22, (20, *shape))):
        with monkeypatch.context() as patch:
            patch.delattr("onnxruntime.copy_tensors")
            device.write(buffer, numbers)
        np.testing.assert_array_equal(device.read(buffer), numbers)


def test_nan_shows_in_the_candidates(many_tokens):
    decoder = open_program(many_tokens, "webgpu", 64)
    call = decoder.runner.forward(decoder.sequence, Inputs([5], 0, np.full((1, 64), np.nan, np.float32)))
    with pytest.raises(NotFinite):
        call.scores()


@pytest.mark.parametrize("program", ["webgpu-fused", "webgpu"])
def test_the_kernels_for_real_widths_match_the_cpu(make_bundle, tmp_path_factory, program):
    """The products, the split norm and attention's tiles all depend on the sizes."""
    widths = {"hidden_size": 512, "intermediate_size": 256, "head_dim": 256, "num_attention_heads": 2}
    scan = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_key_value_heads": 1}
    folder = tmp_path_factory.getbasetemp() / "real-widths"
    bundle = make_bundle(folder if folder.exists() else save_random(qwen(**widths, **scan), folder), "rtn")
    tokens, calls = random_tokens(85), [60, 1, 1, 3, 20]
    expected = logits_in_calls(open_program(bundle, "cpu-plain"), tokens, [85])
    assert mean_kl(expected, logits_in_calls(open_program(bundle, program, 128), tokens, calls)) < 2e-3


def test_a_model_that_is_gone_gives_its_memory_back(random_bundle):
    sizes = []
    for mebibytes in (200, 201, 202):
        decoder = open_program(random_bundle, "webgpu", 64)
        decoder.runner.device.allocate(np.ones(mebibytes << 18, np.float32))
        list(decoder.generate([1], GREEDY, 1))
        sizes.append(psutil.Process().memory_info().rss)
        del decoder
    assert sizes[-1] - sizes[0] < 100 << 20


def test_auto_never_takes_a_software_adapter(random_bundle):
    if not all(adapter.software for adapter in list_adapters()):
        pytest.skip("has a real GPU")
    model = Model.load(random_bundle)
    assert (model.provider, "is a software adapter" in model.notes[0]) == ("cpu", True)
    with pytest.raises(DeltaportError, match="is a software adapter"):
        Model.load(random_bundle, adapter=0)
