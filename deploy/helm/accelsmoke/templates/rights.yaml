{{- $name := include "accelsmoke.clusterName" . }}
# The monitor and the nightly Jobs: they read nodes to count the drained ones, and set their own node's condition.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-node
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-node
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list{{ if .Values.policy.taint }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-node}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-node, namespace: {{ .Release.Namespace }}}
{{- if .Values.admissionPolicy }}
---
# A role cannot say "its own node", so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: accelsmoke
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}-node'
  variables:
    {{- range $version := list "object" "oldObject" }}
    - name: {{ $version }}Labels
      expression: "{{ $version }}.metadata.?labels.orValue({})"
    - name: {{ $version }}Taints
      expression: "{{ $version }}.spec.?taints.orValue([]).filter(taint, taint.key != 'accelsmoke/drained')"
    {{- end }}
  validations:
    - message: accelsmoke may change only the node that its pod is on
      expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: accelsmoke may change only its own label
      expression: >-
        [variables.objectLabels, variables.oldObjectLabels].all(labels, labels.all(key,
        key == 'accelsmoke/drained' || variables.objectLabels[?key] == variables.oldObjectLabels[?key]))
    - message: accelsmoke may change only its own taint, and may not cordon
      expression: >-
        variables.objectTaints == variables.oldObjectTaints && object.spec.?unschedulable == oldObject.spec.?unschedulable
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- if .Values.nightly.enabled }}
---
# The launcher: it lists nodes, and makes Jobs in this namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-launcher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-launcher
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-launcher}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-launcher, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-launcher
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-launcher}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-launcher, namespace: {{ .Release.Namespace }}}
{{- end }}
