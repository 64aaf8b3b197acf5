"""Tensor and operation descriptions, and the graphs made of them. Nothing here knows MLIR."""
