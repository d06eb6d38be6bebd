{{/* The name of objects that belong to no namespace. */}}
{{- define "accelsmoke.clusterName" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}
{{- end }}

{{- define "accelsmoke.labels" -}}
app.kubernetes.io/name: accelsmoke
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "accelsmoke.image" -}}
{{ required "set image to the jobs' image with pytest-accelsmoke added" .Values.image | quote }}
{{- end }}

{{- define "accelsmoke.vendor" -}}
{{- $choices := keys .Values.vendors | sortAlpha | join ", " -}}
{{ index .Values.vendors .Values.vendor | required (printf "vendor must be one of %s" $choices) | toYaml }}
{{- end }}

{{/* The vendor's nodes, as a label selector. */}}
{{- define "accelsmoke.selector" -}}
{{- $terms := list -}}
{{- range $key, $value := (include "accelsmoke.vendor" . | fromYaml).labels -}}
{{- $terms = append $terms (ternary $key (printf "%s=%v" $key $value) (eq (toString $value) "")) -}}
{{- end -}}
{{ join "," $terms | required "the vendor needs a label that selects its nodes" }}
{{- end }}

{{/* The first lines of each container's script. */}}
{{- define "accelsmoke.activation" -}}
{{- with .Values.activate }}
activate() { eval {{ . | replace "'" "'\\''" | squote }}; }
activate || exit 2
{{- end }}
{{- end }}

{{/* The site's settings, as the hook reads them. */}}
{{- define "accelsmoke.settings" -}}
- name: ACCELSMOKE_KUBERNETES_NODE
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
- {name: ACCELSMOKE_PYTHON, value: {{ .Values.python | quote }}}
- {name: ACCELSMOKE_NODE_SELECTOR, value: {{ include "accelsmoke.selector" . | quote }}}
- {name: ACCELSMOKE_REPORT_ONLY, value: {{ .Values.policy.reportOnly | quote }}}
- {name: ACCELSMOKE_TAINT, value: {{ .Values.policy.taint | quote }}}
- {name: ACCELSMOKE_DRAIN_AFTER, value: {{ .Values.policy.drainAfter | quote }}}
- {name: ACCELSMOKE_MAX_RESUMES, value: {{ .Values.policy.maxResumes | quote }}}
- {name: ACCELSMOKE_MAX_DRAINED, value: {{ .Values.policy.maxDrained | quote }}}
- {name: ACCELSMOKE_STATE, value: /var/lib/accelsmoke}
{{- end }}

{{/* What the monitor's pods and the nightly ones share. A node that is cordoned or drained is still checked. */}}
{{- define "accelsmoke.pod" -}}
{{- $vendor := include "accelsmoke.vendor" . | fromYaml -}}
serviceAccountName: {{ .Release.Name }}-node
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- with $vendor.runtimeClassName }}
runtimeClassName: {{ . | quote }}
{{- end }}
tolerations:
  - {key: accelsmoke/drained, operator: Exists}
  - {key: node.kubernetes.io/unschedulable, operator: Exists}
  {{- range concat ($vendor.tolerations | default list) .Values.tolerations }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Root, since the state folder on the node is root's, but with none of root's capabilities. */}}
{{- define "accelsmoke.unprivileged" -}}
{runAsUser: 0, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}
{{- end }}
