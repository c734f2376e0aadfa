apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: shapes
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    terminationGracePeriodSeconds: 40  # The server drains for up to 30 s.
    model:
      runtime: graphkiln
      modelFormat: {name: tensorflow}
      storageUri: s3://bucket/models/shapes_tf2  # A folder of versions, or one model.
