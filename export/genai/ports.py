"""The names by which onnxruntime-genai and Olive know the inputs and outputs of a decoder."""

IDS, EMBEDDINGS, MASK, LOGITS = "input_ids", "inputs_embeds", "attention_mask", "logits"
MEMORIES = {"key": "key", "value": "value", "conv": "conv_state", "recurrent": "recurrent_state"}
"""What a layer may remember: genai's word for it, and the end of its ports' names."""


def past(memory: str) -> str:
    """The name of an input, with %d for the layer."""
    return f"past_key_values.%d.{MEMORIES[memory]}"


def present(past: str) -> str:
    """The output that becomes the input `past` of the next call."""
    return past.replace("past_key_values", "present")
