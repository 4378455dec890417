"""Translates the program that JAX traces of a policy into ONNX. It needs the extra onnx."""
