{{/* What becomes of one DaemonSet's nodes. Takes root, name, values, and what to call the nodes. */}}
{{- define "drainhold.notes" -}}
{{- $mode := include "drainhold.mode" .root.Values }}
{{- if ne $mode "off" }}{{ $mode = include "drainhold.mode" .values }}{{ end -}}
{{ .nodes }}: the mode is {{ $mode }}.
{{- if not (include "drainhold.hasInstaller" .values) }} Nothing is installed on the hosts, so nothing can be held.
{{- else if .values.kubelet.configure }} Each kubelet is pointed at the proxy and restarted, one node at a time.
{{- else }} The kubelets are left alone, so nothing is held until they use the proxy.
  Set kubelet.configure=true, or see the line to set: kubectl -n {{ .root.Release.Namespace }} logs ds/{{ .name }} -c installer
{{- end }}
{{- end }}
