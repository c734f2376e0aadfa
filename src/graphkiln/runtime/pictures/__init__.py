"""From picture files to a batch on the GPU: the host decodes them, and one kernel crops and resizes them all.

tracing (what happens to one picture) -> batching (the graph without its loop) -> reading (each call)
"""
