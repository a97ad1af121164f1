"""The faults in a model or a text that the user can mend."""


class QuantizationError(ValueError):
    """The weights or their activations cannot be quantized."""


class TextError(ValueError):
    """A calibration or evaluation text cannot be used."""
