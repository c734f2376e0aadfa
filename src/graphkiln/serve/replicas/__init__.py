"""Engines in Ray Serve's replicas. The ports, the protocols and the choice of versions stay in the server's process.

Ray Serve's own proxy is not used: its gRPC port is open to every network, and has neither TLS nor our limits.
"""
