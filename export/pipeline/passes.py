"""The two stages of a build as Olive passes.

Olive hashes, caches and copies the files of every model that a pass returns. So the models here hold no files: they
only name the build, whose weights are written once, in its workspace. Only a finished model in the genai format is
handed over whole, for other passes and for evaluators.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from olive.constants import Framework, ModelFileFormat
from olive.hardware import AcceleratorSpec
from olive.model import HfModelHandler, OliveModelHandler, ONNXModelHandler
from olive.model.config.registry import model_handler_registry
from olive.passes import Pass
from olive.passes.pass_config import BasePassConfig, PassConfigParam

from export.genai.folder import GRAPH, RECORD
from export.pipeline.assemble import assemble
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from export.pipeline.weights import fetch, write_weights
from export.pipeline.workspace import Workspace
from runtime.bundle import WEIGHTS
from runtime.errors import DeltaportError


class PassFailed(ValueError):
    """Olive lets a `ValueError` end its command. After most other errors it logs a warning and exits with 0."""


@contextmanager
def _failing_olive() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PassFailed(str(error)) from error


@model_handler_registry("DeltaportModel")
class DeltaportModel(OliveModelHandler):
    """Its attributes are the `checkpoint`, and after the AWQ pass also `output`, `settings` and `key`."""

    resource_keys: tuple[str, ...] = ()

    def __init__(self, model_attributes: dict[str, Any]) -> None:
        super().__init__(Framework.PYTORCH, ModelFileFormat.COMPOSITE_MODEL, model_attributes=model_attributes)

    @property
    def size_on_disk(self) -> int:
        return sum(file.stat().st_size for file in Path(self.model_attributes["output"]).rglob("*"))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DeltaportError("Olive cannot run a bundle. Use runtime.Model, or build with the format genai")

    load_model = prepare_session = run_session = _refuse


class DeltaportAwq(Pass):
    """Quantizes a checkpoint layer by layer. Its options are those of `Settings`, and the folder to write."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        options = {
            name: PassConfigParam(type_=Any, default_value=field.default, description=field.description)
            for name, field in Settings.model_fields.items()
        }
        return options | {"output": PassConfigParam(type_=str, required=True, description="the folder to write")}

    @_failing_olive()
    def _run_for_config(
        self, model: OliveModelHandler, config: BasePassConfig, output_model_path: str
    ) -> DeltaportModel:
        checkpoint = _checkpoint(model)
        settings = Settings.parse(**{name: getattr(config, name) for name in Settings.model_fields})
        source = Source.preview(checkpoint, settings)
        with Workspace.claim(config.output) as workspace:
            source = fetch(source, settings, workspace)
            key = write_weights(source, settings, workspace)
        places = {"checkpoint": str(source.definition.checkpoint.place), "output": str(workspace.output)}
        return DeltaportModel(places | {"settings": settings.model_dump(mode="json"), "key": key})


class DeltaportOnnx(Pass):
    """Writes the ONNX graphs for the weights of `DeltaportAwq`, checks the model, and puts it in its folder."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        description = "in the genai format, give Olive a copy of the model for later passes and evaluators"
        return {"hand_over": PassConfigParam(type_=bool, default_value=True, description=description)}

    @_failing_olive()
    def _run_for_config(
        self, model: OliveModelHandler, config: BasePassConfig, output_model_path: str
    ) -> OliveModelHandler:
        if not isinstance(model, DeltaportModel) or "output" not in model.model_attributes:
            raise DeltaportError("DeltaportOnnx must follow DeltaportAwq")
        build = model.model_attributes
        settings = Settings.parse(**build["settings"])
        with Workspace.claim(build["output"]) as workspace:
            assemble(Source.open(build["checkpoint"], settings), settings, workspace, build["key"])
        if settings.format == "genai" and config.hand_over:
            return _onnx_model(workspace.output, Path(output_model_path))
        return DeltaportModel(build)


def _checkpoint(model: OliveModelHandler) -> str:
    """The build reads a checkpoint itself, so it refuses whatever would make transformers load other weights."""
    if isinstance(model, DeltaportModel):
        return model.model_attributes["checkpoint"]
    if not isinstance(model, HfModelHandler):
        raise DeltaportError(f"DeltaportAwq takes an HfModel, not {model.model_type}")
    if model.adapter_path:
        raise DeltaportError("the input model has an adapter_path. Give the adapter to export.build instead")
    if choices := model.get_load_kwargs().keys() & {"gguf_file", "revision", "subfolder", "variant"}:
        raise DeltaportError(f"DeltaportAwq cannot follow {min(choices)} in load_kwargs. Name the checkpoint's folder")
    return model.model_path


def _onnx_model(built: Path, folder: Path) -> ONNXModelHandler:
    """A copy, because Olive would delete a model that it saves onto itself. Later passes would outdate the record."""
    shutil.copytree(built, folder, ignore=shutil.ignore_patterns(RECORD), dirs_exist_ok=True)
    others = sorted(str(file) for file in folder.iterdir() if file.name not in (GRAPH, WEIGHTS))
    return ONNXModelHandler(folder, GRAPH, model_attributes={"additional_files": others})
