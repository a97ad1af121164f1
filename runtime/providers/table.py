"""The providers, by the name that users and manifests give them."""

from runtime.providers.cpu import Cpu
from runtime.providers.device import Device
from runtime.providers.directml import DirectML
from runtime.providers.webgpu import WebGpu

GPUS: tuple[type[Device], ...] = (DirectML, WebGpu)
PROVIDERS: dict[str, type[Device]] = {kind.provider: kind for kind in GPUS} | {Cpu.provider: Cpu}
