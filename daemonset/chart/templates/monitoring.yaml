{{- define "drainhold.monitoringMetadata" -}}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "drainhold.labels" .root | nindent 2 }}
  {{- include "drainhold.strings" .labels | replace "\n" "\n  " }}
{{- end }}

{{- with .Values.monitoring.podMonitor }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: drainhold
  {{- include "drainhold.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [drainhold, drainhold-controller]}
  podMetricsEndpoints:
    - port: metrics
      # The label namespace is that of the held pods, not drainhold's.
      honorLabels: true
      interval: {{ toString .interval | regexMatch "^[0-9]+$" | ternary (printf "%vs" .interval) .interval | quote }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}{{ end }}

{{- with .Values.monitoring.alerts }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: drainhold
  {{- include "drainhold.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}{{ end }}

{{- with .Values.monitoring.dashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: drainhold-dashboard
  {{- include "drainhold.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
data:
  drainhold.json: |
    {{- $.Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}{{ end }}
