"""A stored policy as an ONNX model."""
