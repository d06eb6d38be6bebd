{{/* The Job of one node. pytest_accelsmoke.schedulers.nightly fills in the words between @ signs. */}}
{{- define "accelsmoke.job" -}}
{{- $vendor := include "accelsmoke.vendor" . | fromYaml -}}
{{- $options := concat (list (print "--accel=" $vendor.accel) (print "--accel-level=" .Values.nightly.level)) .Values.options -}}
{{- if .Values.nightly.resultsClaim }}
{{- $options = append $options "--accel-json=/results/@DATE@/{host}.json" -}}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  generateName: {{ .Release.Name }}-nightly-
  namespace: {{ .Release.Namespace }}
  labels: {{- include "accelsmoke.labels" . | nindent 4 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int .Values.nightly.deadlineSeconds }}
  ttlSecondsAfterFinished: 72000
  template:
    metadata:
      labels: {{- include "accelsmoke.labels" . | nindent 8 }}
        app.kubernetes.io/component: nightly
    spec:
      {{- include "accelsmoke.pod" . | nindent 6 }}
      restartPolicy: Never
      nodeSelector:
        {{- range $vendor.nightlySelectors }}
        {{ quote . }}: "@LABEL {{ . }}@"
        {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchFields: [{key: metadata.name, operator: In, values: ["@NODE@"]}]
      containers:
        - name: check
          image: {{ include "accelsmoke.image" . }}
          command:
            - bash
            - -c
            - |
              {{- include "accelsmoke.activation" . | nindent 14 }}
              exec "$ACCELSMOKE_PYTHON" -m pytest_accelsmoke.schedulers.hook nightly 1800 "$@"
            - nightly
          args: {{ toJson $options }}
          env: {{- include "accelsmoke.settings" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          # All of the node's devices, so that the Job waits for them and never runs beside a training job.
          resources:
            limits: { {{ quote $vendor.resource }}: "@COUNT@" }
          securityContext: {{ include "accelsmoke.unprivileged" . }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/accelsmoke}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if .Values.nightly.resultsClaim }}
            - {name: results, mountPath: /results}
            {{- end }}
      volumes:
        - {name: state, hostPath: {path: {{ quote .Values.stateFolder }}, type: DirectoryOrCreate}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        {{- with .Values.nightly.resultsClaim }}
        - {name: results, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
{{- end }}

{{- if .Values.nightly.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .Release.Name }}-nightly
  labels: {{- include "accelsmoke.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.nightly.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          {{- /* It may run on a healthy accelerator node, which has the large image already. */}}
          {{- $pod := include "accelsmoke.pod" . | fromYaml }}
          serviceAccountName: {{ .Release.Name }}-launcher
          imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
          tolerations: {{ slice $pod.tolerations 2 | toJson }}
          restartPolicy: Never
          containers:
            - name: launch
              image: {{ include "accelsmoke.image" . }}
              command:
                - bash
                - -c
                - |
                  {{- include "accelsmoke.activation" . | nindent 18 }}
                  exec "$ACCELSMOKE_PYTHON" -m pytest_accelsmoke.schedulers.nightly "$@"
                - launch
              args:
                - {{ include "accelsmoke.selector" . | quote }}
                - {{ (include "accelsmoke.vendor" . | fromYaml).resource | quote }}
                - {{ include "accelsmoke.job" . | fromYaml | toJson | quote }}
              env:
                - {name: ACCELSMOKE_PYTHON, value: {{ .Values.python | quote }}}
              securityContext: {{ include "accelsmoke.unprivileged" . }}
{{- end }}
