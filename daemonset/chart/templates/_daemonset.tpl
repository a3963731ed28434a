{{/* One DaemonSet. Takes root, name, values, and for a pool its name and the expressions that select it. */}}
{{- define "drainhold.daemonSet" -}}
{{- $values := .values }}
{{- $image := include "drainhold.image" . }}
{{- $cgroups := or $values.agent.standIn $values.agent.evict }}
{{- $installer := include "drainhold.hasInstaller" $values }}
{{- if not $installer }}
{{- if and (eq (include "drainhold.mode" $values) "hold") (ne (include "drainhold.mode" .root.Values) "off") }}
{{- fail "installer.enabled=false needs mode=observe, since nothing can be held without the proxy" }}
{{- end }}
{{- if or $values.kubelet.configure $values.startupTaint }}
{{- fail "kubelet.configure and startupTaint need installer.enabled" }}
{{- end }}
{{- end }}
{{- $sockets := dir $values.agent.listen }}
{{- $namespaces := include "drainhold.netnsDirs" $values | splitList ":" }}
{{- range list $values.proxy.listen $values.proxy.runtime "/run/containerd/" }}
{{- if contains (print $sockets "/") . }}
{{- fail "agent.listen needs a folder of its own, since the agent must not see a CRI socket" }}
{{- end }}
{{- $socket := . }}
{{- range $namespaces }}
{{- if contains (print (trimSuffix "/" .) "/") $socket }}
{{- fail "agent.netnsDirs is too wide, since the agent must not see a CRI socket" }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "drainhold.labels" .root | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: drainhold
      app.kubernetes.io/component: {{ .name }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "drainhold.labels" .root | nindent 8 }}
        app.kubernetes.io/component: {{ .name }}
        {{- include "drainhold.strings" $values.podLabels | replace "\n" "\n        " }}
      annotations:
        kubectl.kubernetes.io/default-container: agent
        # The agent is needed until the last other pod has gone.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
        {{- include "drainhold.strings" $values.podAnnotations | replace "\n" "\n        " }}
    spec:
      serviceAccountName: drainhold
      priorityClassName: {{ $values.priorityClassName | quote }}
      {{- if $installer }}
      # The installer reaches the host's files and its systemd through PID 1.
      hostPID: true
      # An uninstall waits for a switch of the kubelet that is under way.
      terminationGracePeriodSeconds: 120
      # The installer sets this once it is done, so that helm --wait and rollouts wait for it.
      readinessGates:
        - conditionType: drainhold/installed
      {{- end }}
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $values.nodeSelector }}
      nodeSelector:
        {{- include "drainhold.strings" . | trim | nindent 8 }}
      {{- end }}
      {{- with concat $values.nodeExpressions .expressions }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- toYaml . | nindent 18 }}
      {{- end }}
      tolerations:
        {{- toYaml $values.tolerations | nindent 8 }}
      containers:
        - name: agent
          image: {{ $image }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            {{- include "drainhold.agentArgs" . | nindent 12 }}
          env:
            - name: DRAINHOLD_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with $values.agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int $values.agent.metricsPort }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml $values.agent.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # To enter a pod's network namespace{{ if $values.agent.standIn }}, and divert its connections{{ end }}.
            capabilities: {drop: [ALL], add: [SYS_ADMIN{{ if $values.agent.standIn }}, NET_ADMIN{{ end }}]}
            # Under SELinux, a confined container may not open the host's files or serve a host process.
            seLinuxOptions: {type: spc_t}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: socket, mountPath: {{ $sockets }}}
            {{- if $cgroups }}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            {{- end }}
            {{- if include "drainhold.hasController" .root }}
            - {name: token, mountPath: /run/secrets/drainhold, readOnly: true}
            {{- end }}
            {{- range $index, $folder := $namespaces }}
            - {name: netns-{{ $index }}, mountPath: {{ $folder }}, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
        {{- if $installer }}
        - name: installer
          image: {{ $image }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            {{- include "drainhold.installerArgs" $values | nindent 12 }}
          env:
            - name: DRAINHOLD_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: DRAINHOLD_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources:
            {{- toYaml $values.installer.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
        {{- end }}
      volumes:
        - name: socket
          {{- if $installer }}
          hostPath: {path: {{ $sockets }}, type: DirectoryOrCreate}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if $cgroups }}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- end }}
        {{- if include "drainhold.hasController" .root }}
        - name: token
          projected:
            sources: [{serviceAccountToken: {path: token, audience: drainhold-controller, expirationSeconds: 3600}}]
        {{- end }}
        {{- range $index, $folder := $namespaces }}
        - name: netns-{{ $index }}
          hostPath: {path: {{ $folder }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
