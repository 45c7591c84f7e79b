"""Running TensorRT engines, with `tensorrt` or `tensorrt-rtx`. Either is imported only when needed."""
