"""The two stages of a build as Olive passes.

Olive hashes, caches and copies the files of every model that a pass returns. So the models here hold no files: they
only name the build, whose weights are written once, in its workspace.
"""

from pathlib import Path
from typing import Any, NoReturn

from olive.constants import Framework, ModelFileFormat
from olive.hardware import AcceleratorSpec
from olive.model import OliveModelHandler
from olive.model.config.registry import model_handler_registry
from olive.passes import Pass
from olive.passes.pass_config import BasePassConfig, PassConfigParam

from export.pipeline.assemble import assemble
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from export.pipeline.weights import fetch, write_weights
from export.pipeline.workspace import Workspace
from runtime.errors import DeltaportError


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
        raise DeltaportError("Olive cannot run a bundle. Use runtime.Model or python -m export.evaluate")

    load_model = prepare_session = run_session = _refuse


class DeltaportAwq(Pass):
    """Quantizes a checkpoint layer by layer. Its options are those of `Settings`, and the bundle's folder."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        options = {
            name: PassConfigParam(type_=Any, default_value=field.default, description=field.description)
            for name, field in Settings.model_fields.items()
        }
        return options | {"output": PassConfigParam(type_=str, required=True, description="the bundle's folder")}

    def _run_for_config(
        self, model: OliveModelHandler, config: BasePassConfig, output_model_path: str
    ) -> DeltaportModel:
        checkpoint = model.model_attributes["checkpoint"] if isinstance(model, DeltaportModel) else model.model_path
        settings = Settings.parse(**{name: getattr(config, name) for name in Settings.model_fields})
        source = Source.preview(checkpoint, settings)
        with Workspace.claim(config.output) as workspace:
            source = fetch(source, checkpoint, settings, workspace)
            key = write_weights(source, settings, workspace)
        places = {"checkpoint": str(source.definition.checkpoint.folder), "output": str(workspace.output)}
        return DeltaportModel(places | {"settings": settings.model_dump(mode="json"), "key": key})


class DeltaportOnnx(Pass):
    """Writes the ONNX graphs for the weights of `DeltaportAwq`, checks the bundle, and puts it in its folder."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        return {}

    def _run_for_config(
        self, model: OliveModelHandler, config: BasePassConfig, output_model_path: str
    ) -> DeltaportModel:
        if not isinstance(model, DeltaportModel) or "output" not in model.model_attributes:
            raise DeltaportError("DeltaportOnnx must follow DeltaportAwq")
        build = model.model_attributes
        settings = Settings.parse(**build["settings"])
        with Workspace.claim(build["output"]) as workspace:
            assemble(Source.open(build["checkpoint"], settings), settings, workspace, build["key"])
        return DeltaportModel(build)
