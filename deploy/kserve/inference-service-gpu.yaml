apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: shapes-gpu
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    terminationGracePeriodSeconds: 40  # The server drains for up to 30 s.
    model:
      runtime: graphkiln
      modelFormat: {name: tensorflow}
      storageUri: s3://bucket/models/shapes_tf2
      image: graphkiln:gpu  # Put your registry before it.
      args: [--device=cuda]  # KServe adds it to the runtime's. Without a GPU the pod then fails, and is not just slow.
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {memory: 16Gi, nvidia.com/gpu: "1"}
