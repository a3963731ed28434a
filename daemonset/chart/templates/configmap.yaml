apiVersion: v1
kind: ConfigMap
metadata:
  name: drainhold
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "drainhold.labels" . | nindent 4 }}
data:
  mode: {{ include "drainhold.mode" .Values | quote }}
  {{- range $pool, $overrides := .Values.pools }}
  {{- if hasKey $overrides "mode" }}
  mode.{{ include "drainhold.poolName" $pool }}: {{ include "drainhold.mode" $overrides | quote }}
  {{- end }}
  {{- end }}
