"""ONNX Runtime as a peer, on the CPU and with as many threads as we have."""

from fusion_mlir import settings


def session_of(model):
    """`model` is a path, or a file's bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
