"""Export checkpoints as ONNX files, for programs that have no Keras."""
