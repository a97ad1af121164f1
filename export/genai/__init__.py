"""The format of onnxruntime-genai: one decoder graph, with the files that other programs need around it."""
