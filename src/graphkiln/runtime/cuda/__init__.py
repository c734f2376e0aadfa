"""The CUDA back end. For each input shape, a segment goes through these parts and ends as one CUDA graph.

rules -> fusion -> kernels -> schedule -> tuning -> program
                                      (device compiles, launches and records)
"""
