{{- if not (has .Values.device (list "cuda" "cpu")) }}
{{- fail (printf "device must be cuda or cpu, not %v" .Values.device) }}
{{- end }}
{{- $image := printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $workerImage := printf "%s:%v" .Values.workerImage.repository (.Values.workerImage.tag | default .Chart.AppVersion) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: &labels
    app.kubernetes.io/name: disagg
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
spec:
  # Two operators would both restart pods, and serving does not depend on one being up.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, disagg_operator]
          env:
            - {name: DISAGG_IMAGE, value: {{ $image | quote }}}
            - {name: DISAGG_WORKER_IMAGE, value: {{ $workerImage | quote }}}
            - {name: DISAGG_PULL_POLICY, value: {{ .Values.image.pullPolicy | quote }}}
            - {name: DISAGG_DEVICE, value: {{ .Values.device | quote }}}
            - {name: DISAGG_NAMESPACE, value: {{ .Values.watchNamespace | quote }}}
            - {name: DISAGG_LIVENESS_URL, value: "http://0.0.0.0:8080/live"}
            - name: POD_ID # or kopf looks the user up
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
