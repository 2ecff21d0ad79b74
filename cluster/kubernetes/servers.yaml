# Three servers. They need no right in Kubernetes. See docs/kubernetes.md.

# For clients: only the servers that are ready.
apiVersion: v1
kind: Service
metadata: {name: allot, namespace: allot}
spec:
  selector: {app.kubernetes.io/name: allot-server}
  ports: [{name: client, port: 7340}]
---
# A name for each server, which must resolve before the cluster is initialised.
apiVersion: v1
kind: Service
metadata: {name: servers, namespace: allot}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: allot-server}
  ports: [{name: client, port: 7340}, {name: peer, port: 7341}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: allot, namespace: allot}
spec:
  serviceName: servers
  replicas: 3
  # None is ready until all three are there.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: allot-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: allot-server}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7340
        fsGroup: 7340
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app.kubernetes.io/name: allot-server}
      containers:
        - name: server
          image: allot
          args:
            - server
            - --listen=0.0.0.0:7340
            - --peer-listen=0.0.0.0:7341
            - --advertise=https://$(ALLOT_NAME).servers.allot.svc:7340
            - --peer-advertise=$(ALLOT_NAME).servers.allot.svc:7341
            - --cert=/etc/allot/tls.crt
            - --key=/etc/allot/tls.key
            - --peer-ca=/etc/allot/ca.crt
            - --stop-notice=5s
          env:
            - name: ALLOT_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: ALLOT_CA, value: /etc/allot/ca.crt}
          ports: [{name: client, containerPort: 7340}, {name: peer, containerPort: 7341}]
          readinessProbe: {httpGet: {path: /readyz, port: client}, periodSeconds: 2, failureThreshold: 1}
          startupProbe: {httpGet: {path: /healthz, port: client}, periodSeconds: 2, failureThreshold: 300}
          livenessProbe: {httpGet: {path: /healthz, port: client}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/allot}
            - {name: certs, mountPath: /etc/allot, readOnly: true}
      volumes:
        - name: certs
          secret: {secretName: allot-servers, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: allot-server, namespace: allot}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: allot-server}
