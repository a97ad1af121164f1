"""Weight quantization for any model whose layers declare their scale groups: AWQ, clipping and error feedback."""
