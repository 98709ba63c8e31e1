# Needs KubeRay 1.6 or newer, the Secret pcb-credentials, and IMAGE filled in by envsubst;
# see docs/deployment.md. KubeRay itself adds the probes and a /dev/shm in memory.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: pcb, namespace: pcb}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}  # KubeRay generates the token, into the Secret pcb
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}  # version 1 cannot be asked for its limits

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {dashboard-host: 0.0.0.0}
    template:
      metadata:
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
      spec:
        # The head runs each job's driver and the pipeline's CPU stages, so never on a spot node.
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
        securityContext: &pod-security
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: ${IMAGE}
            envFrom: &credentials
              - secretRef: {name: pcb-credentials}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "4", memory: 8Gi}
              limits: {cpu: "4", memory: 8Gi}

  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: ${IMAGE}
              envFrom: *credentials
              securityContext: *container-security
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
---
# NCCL's and gloo's ports have no authentication. `kubectl port-forward` is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: pcb, namespace: pcb}
spec:
  podSelector:
    matchLabels: {ray.io/cluster: pcb}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: pcb}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {protocol: TCP, port: 8265}
