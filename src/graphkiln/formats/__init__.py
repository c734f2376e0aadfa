"""Stage 1: TensorFlow's files, read without TensorFlow."""
