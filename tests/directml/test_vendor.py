"""What DirectML asks of a GPU's driver, and `auto` where WebGPU fails. Both need Wine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from runtime import Model
from tests.faults import graph_file, read_graph

COUNT = """
import json, sys, vendor_mock
from runtime.bundle import Bundle
from runtime.engine.runner import Runner
from runtime.providers.device import Wishes
from runtime.providers.directml import DirectML
bundle = Bundle.open(sys.argv[1])
runner = Runner(DirectML(bundle, Wishes()), bundle.manifest.programs[sys.argv[2]])
runner.read(runner.start(64), [1] * int(sys.argv[3])).scores()
print(json.dumps([vendor_mock.requests[vendor_mock.FOUR_BIT_PRODUCT], vendor_mock.requests.total()]))
"""


@pytest.fixture(autouse=True)
def needs_wine():
    pytest.importorskip("d3d12_shim", reason="needs tests/wine")


def requests(bundle, program, tokens):
    """Those for the 4-bit product, and all. The mock driver stays for good, so it gets a process of its own."""
    command = [sys.executable, "-c", COUNT, bundle, program, str(tokens)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize("tokens", [1, 64])
def test_every_product_asks_for_the_vendors_kernel_and_the_plain_program_for_none(random_bundle, tokens):
    graphs = [read_graph(graph_file(random_bundle, "dml", role, tokens)).graph for role in ("body", "head")]
    products = sum(node.op_type == "MatMulNBits" for graph in graphs for node in graph.node)
    assert requests(random_bundle, "dml", tokens)[0] == products == 13
    assert requests(random_bundle, "dml-plain", tokens) == [0, 0]


def test_auto_goes_from_the_failing_webgpu_to_directml(random_bundle):
    model = Model.load(random_bundle, context=32)
    assert model.provider == "dml"
    assert model.notes[0].startswith("Chose DirectML, which reads")
    assert "Not WebGPU: " in model.notes[0]
    assert "lacks shader model 6" in model.notes[0]
    assert "not installed" not in model.notes[0]
    assert len(list(model.generate([1, 2], 2, ignore_stop=True))) == 2
