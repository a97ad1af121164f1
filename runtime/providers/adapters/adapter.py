"""What is known about a GPU without starting it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Adapter:
    index: int
    """Its place in the system's list, which users and DirectML choose by."""
    name: str
    driver: str
    dedicated_bytes: int
    shared_bytes: int
    rank: int = 0
    """Its place in the list with the most powerful first, which WebGPU chooses by."""
    software: bool = False
    """Whether it is only the CPU, acting as a GPU."""
