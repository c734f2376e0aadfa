"""The model server: one core that knows models and arrays, and thin adapters for the protocols.

    files      what is on disk or in object storage: repositories, configs, warm-up requests, the engine cache
    core       the process that holds the engines: loading, versions, queues and batches
    front      what every protocol needs: listeners, bodies, JSON, statistics
    kserve     Triton's protocol, over HTTP and gRPC
    tfserving  TensorFlow Serving's protocol, over REST and gRPC
    workers    front ends in processes of their own
    replicas   engines in processes of their own, which Ray Serve places, counts and restarts

`server.serve` runs it. Nothing is imported here, so that the command line can read `settings` and `flags` at once.
"""
