"""The process that holds the engines: loading, versions, queues and batches."""
