"""TensorRT: plans for exports, and a back end that runs segments in them."""
