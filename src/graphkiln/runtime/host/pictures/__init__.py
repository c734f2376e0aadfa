"""Image files to the very pixels that TensorFlow gives. Each library is imported when it is first needed."""
