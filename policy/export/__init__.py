"""A stored policy as an ONNX model, or as C source."""
