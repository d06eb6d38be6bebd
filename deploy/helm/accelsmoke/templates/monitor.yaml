{{- if .Values.monitor.enabled }}
{{- $vendor := include "accelsmoke.vendor" . | fromYaml }}
{{- $ownClass := and .Values.priorityClass.create (not .Values.priorityClass.name) }}
{{- if $ownClass }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "accelsmoke.clusterName" . }}
  labels: {{- include "accelsmoke.labels" . | nindent 4 }}
value: {{ int .Values.priorityClass.value }}
# A training job is never stopped to make room for a monitor.
preemptionPolicy: Never
description: The accelsmoke monitor, which is scheduled before jobs and evicted after them.
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-monitor
  labels: {{- include "accelsmoke.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "accelsmoke.labels" . | nindent 6 }}
      app.kubernetes.io/component: monitor
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {{- include "accelsmoke.labels" . | nindent 8 }}
        app.kubernetes.io/component: monitor
    spec:
      {{- include "accelsmoke.pod" . | nindent 6 }}
      priorityClassName: {{ ternary (include "accelsmoke.clusterName" .) .Values.priorityClass.name $ownClass | quote }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- range $key, $value := $vendor.labels }}
                  {{- if eq (toString $value) "" }}
                  - {key: {{ quote $key }}, operator: Exists}
                  {{- else }}
                  - {key: {{ quote $key }}, operator: In, values: [{{ quote $value }}]}
                  {{- end }}
                  {{- end }}
      containers:
        - name: monitor
          image: {{ include "accelsmoke.image" . }}
          command:
            - bash
            - -c
            - |
              {{- include "accelsmoke.activation" . | nindent 14 }}
              trap 'exit 0' TERM
              while true; do
                "$ACCELSMOKE_PYTHON" -m pytest_accelsmoke.schedulers.hook periodic 60 "$@"
                sleep {{ int .Values.monitor.intervalSeconds }} & wait
              done
            - monitor
          args: {{ prepend .Values.options (print "--accel=" $vendor.accel) | toJson }}
          env:
            {{- include "accelsmoke.settings" . | nindent 12 }}
            - {name: ACCELSMOKE_PASSIVE_ONLY, value: "yes"}
            {{- range $name, $value := $vendor.monitorVariables }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          resources: {{ toJson .Values.monitor.resources }}
          {{- if $vendor.privileged }}
          securityContext: {runAsUser: 0, privileged: true}
          {{- else }}
          securityContext: {{ include "accelsmoke.unprivileged" . }}
          {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/accelsmoke}
            {{- range $number, $path := $vendor.hostPaths }}
            - {name: host-{{ $number }}, mountPath: {{ quote $path }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: state, hostPath: {path: {{ quote .Values.stateFolder }}, type: DirectoryOrCreate}}
        {{- range $number, $path := $vendor.hostPaths }}
        - {name: host-{{ $number }}, hostPath: {path: {{ quote $path }}}}
        {{- end }}
{{- end }}
