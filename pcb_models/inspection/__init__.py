"""From image files to verdicts, with NumPy, OpenCV and ONNX Runtime. No torch."""
