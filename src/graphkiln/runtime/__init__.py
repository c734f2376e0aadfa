"""Stage 6: cut the graph into segments, give each to a back end, and run them in order."""
