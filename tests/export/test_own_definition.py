"""`--definition FILE` is the only way that a build loads code."""

import json
import re
import shutil
from pathlib import Path

import pytest

from export.build import build
from runtime import Model
from runtime.errors import DeltaportError
from tests.checkpoints import mean_kl, reference
from tests.families import checkpoint_of
from tests.programs import random_tokens

GUIDE = Path(__file__).parents[2] / "docs" / "adding-a-model.md"
LLAMA = "from export.families.llama import Llama\n"


@pytest.fixture
def unknown(tmp_path, tmp_path_factory):
    """Llama's weights under a model_type that no family has, with code beside them that must never run."""
    folder = shutil.copytree(checkpoint_of("llama", tmp_path_factory), tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "model.Mine"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.py").write_text("raise SystemExit('code ran from the checkpoint')")
    return folder


def build_with(source, checkpoint):
    (file := checkpoint.parent / "mine.py").write_text(source)
    return build(checkpoint, checkpoint.parent / "bundle", definition=file, quant="none", check=False)


def test_an_unknown_model_is_refused_with_a_hint_and_its_code_is_not_run(unknown, tmp_path):
    with pytest.raises(DeltaportError, match="--definition FILE"):
        build(unknown, tmp_path / "bundle", quant="none")


def test_the_definition_in_the_guide_builds_llama(unknown, tmp_path_factory):
    source = re.search(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)[1]
    bundle, tokens = build_with(source, unknown), random_tokens(40)
    expected = reference(checkpoint_of("llama", tmp_path_factory))(tokens)
    assert mean_kl(expected, Model.load(bundle.folder, "cpu").logits(tokens)) < 1e-4
    assert str(unknown.parent) not in bundle.manifest.model_dump_json()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LLAMA, "one subclass of export.definition.Definition, not 0"),
        (LLAMA + "class A(Llama): ...\nclass B(Llama): ...", "not 2"),
        ("from export.definition import Definition\nclass A(Definition): ...", "lacks head, layer, config_type"),
        ("\n\nimport no_such_package", r"mine.py, line 3\): ModuleNotFoundError"),
        ("def broken(:", r"SyntaxError.*line 1"),
        (
            LLAMA + "class A(Llama):\n def layer(self, *a):\n  layer = super().layer(*a)\n"
            "  layer.forward = lambda x, step: x.sort().values\n  return layer",
            "sort.*no lowering",
        ),
    ],
)
def test_a_faulty_definition_is_explained(unknown, source, message):
    with pytest.raises(DeltaportError, match=message):
        build_with(source, unknown)


def test_a_missing_file_is_named(unknown, tmp_path):
    with pytest.raises(DeltaportError, match=r"absent\.py is not a file"):
        build(unknown, tmp_path / "bundle", definition=tmp_path / "absent.py")
