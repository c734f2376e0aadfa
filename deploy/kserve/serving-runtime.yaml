# Lets an InferenceService in this namespace ask for `runtime: graphkiln`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: graphkiln
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    # With autoSelect, it would take over every TensorFlow model of the namespace at its next rollout.
    - {name: tensorflow, version: "1", autoSelect: false}
    - {name: tensorflow, version: "2", autoSelect: false}
  protocolVersions: [v1, v2, grpc-v1, grpc-v2]
  containers:
    - name: kserve-container
      image: graphkiln:cpu  # Put your registry before it.
      args:
        - /mnt/models
        - "--model-name={{.Name}}"
        - --http-port=8080
        - --grpc-port=9000
        - --no-allow-metrics  # They are on the HTTP port too.
      # The ports open before the models are built, so a long build is live but not ready.
      startupProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 2
        failureThreshold: 60
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 5
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
  volumes:
    - {name: scratch, emptyDir: {}}
