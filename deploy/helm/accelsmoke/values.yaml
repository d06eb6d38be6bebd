# The jobs' own image with pytest-accelsmoke added, as deploy/Dockerfile makes it. Required.
image: ""
imagePullSecrets: []
# The image's Python, and a bash command to run before it.
python: python3
activate: ""

# One of the `vendors` below. For a cluster with several, install the chart once for each.
vendor: nvidia

# More options for the checks, such as --accel-expect=8, --accel-ignore=CODE, --accel-escalate=CODE or --accel-strict.
options: []

policy:
  # Log what would be done, and set the condition to Unknown where it would be True.
  reportOnly: true
  # Also taint a faulty node with accelsmoke/drained:NoSchedule.
  taint: false
  # The rest are as in the site file. An empty value turns its rule off.
  drainAfter: ""
  maxResumes: 2
  maxDrained: 10%

# The DaemonSet. It reads passively, asks for no device, and is safe beside a job.
monitor:
  enabled: true
  intervalSeconds: 60
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 512Mi}

# The full check, with all of a node's devices.
nightly:
  enabled: true
  schedule: "0 2 * * *"
  level: standard
  # How long a Job may wait for its node's devices and run. After that, the node has no record for the night.
  deadlineSeconds: 14400
  # A ReadWriteMany claim for the records, as DATE/NODE.json. Without one, they are only in each node's stateFolder.
  resultsClaim: ""

# On each node: the log, the recent records and the policy's counts.
stateFolder: /var/lib/accelsmoke

# The monitor's priority, so that it has room on a full node. The nightly Jobs have none, and never displace a job.
priorityClass:
  create: true
  # An existing class to use instead, such as system-node-critical.
  name: ""
  value: 1000000

# Lets a pod change only its own node, and on it only this chart's label and taint. Needs Kubernetes 1.30.
admissionPolicy: true

# `labels` selects the nodes: an empty value accepts any, and null removes a label.
# `privileged` is for the monitor, which is given no device and must still see the device files and the kernel log.
vendors:
  nvidia:
    accel: cuda
    resource: nvidia.com/gpu
    labels: {nvidia.com/gpu.present: "true"}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    # NVML works without it. The kernel log, with its Xids, does not.
    privileged: false
    # Set it to nvidia if that is not the nodes' default runtime.
    runtimeClassName: ""
    monitorVariables: {NVIDIA_VISIBLE_DEVICES: all, NVIDIA_DRIVER_CAPABILITIES: "compute,utility"}
  amd:
    accel: cuda
    resource: amd.com/gpu
    labels: {feature.node.kubernetes.io/amd-gpu: "true"}
    tolerations: [{key: amd.com/gpu, operator: Exists}]
    privileged: true
  tpu:
    accel: tpu
    resource: google.com/tpu
    labels: {cloud.google.com/gke-tpu-accelerator: ""}
    tolerations: [{key: google.com/tpu, operator: Exists}]
    privileged: true
    # On GKE, a pod that asks for TPUs selects these by value, so each Job takes them from its node.
    nightlySelectors: [cloud.google.com/gke-tpu-accelerator, cloud.google.com/gke-tpu-topology]
  ascend:
    accel: npu
    resource: huawei.com/Ascend910
    labels: {accelerator: huawei-Ascend910}
    tolerations: [{key: huawei.com/Ascend910, operator: Exists}]
    privileged: true
    # Mounted read-only in the monitor.
    hostPaths: [/usr/local/Ascend/driver, /usr/local/dcmi, /usr/local/bin/npu-smi]

# For the nodes' other taints.
tolerations: []
