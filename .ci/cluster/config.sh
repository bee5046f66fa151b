# shellcheck shell=bash
# Certificates, and the configuration files of the control plane and of each node.

make_cert() { # NAME SUBJECT OPENSSL_ARG...
  local name=$1 subject=$2
  shift 2
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$subject" \
    -keyout "$PKI/$name.key" -out "$PKI/$name.crt" "$@" 2>>"$DIR/logs/openssl.log"
}

make_leaf() { make_cert "$@" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=CA:FALSE; }

make_user() { # NAME SUBJECT
  make_leaf "$1" "$2" -addext extendedKeyUsage=clientAuth
  cat >"$STATE/$1.kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: $1}}]
clusters: [{name: test, cluster: {server: "https://$CONTROL_IP:6443", certificate-authority: $PKI/ca.crt}}]
users: [{name: $1, user: {client-certificate: $PKI/$1.crt, client-key: $PKI/$1.key}}]
END
  chmod 600 "$STATE/$1.kubeconfig"
}

write_config() {
  local node addresses=IP:$CONTROL_IP,IP:$API_SERVICE_IP
  mkdir -p "$PKI" "$STATE"/control/{var-lib,var-log}
  for node in "${NODES[@]}"; do addresses+=,IP:$(address_of "$node"); done
  make_cert ca /CN=test-ca -addext keyUsage=critical,keyCertSign
  make_leaf server /CN=server -addext extendedKeyUsage=serverAuth -addext \
    "subjectAltName=$addresses,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/sa.key"
  make_user admin /O=system:masters/CN=admin
  make_user controller-manager /CN=system:kube-controller-manager
  make_user scheduler /CN=system:kube-scheduler
  make_user proxy /CN=system:kube-proxy
  cat >"$STATE/Corefile" <<END
.:53 {
  bind $CONTROL_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/admin.kubeconfig test
    pods insecure
    ttl $DNS_TTL
  }
}
END
  printf 'nameserver %s\nsearch svc.cluster.local cluster.local\noptions ndots:5\n' "$CONTROL_IP" \
    >"$STATE/resolv.conf"
}

write_node_config() { # NODE
  local home=$STATE/$1
  mkdir -p "$home"/{cni,var-lib,var-log}
  make_user "$1" "/O=system:nodes/CN=system:node:$1"
  # Nothing here asks for a lowered OOM score, which needs CAP_SYS_RESOURCE.
  cat >"$home/containerd.toml" <<END
version = 2
root = "$home/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
grpc.address = "$home/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE_IMAGE"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$home/cni"}
END
  cat >"$home/cni/10-bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$(pods_of "$1")"}}]}
END
  cat >"$home/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $(address_of "$1")
tlsCertFile: $PKI/server.crt
tlsPrivateKeyFile: $PKI/server.key
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
containerRuntimeEndpoint: unix://$home/containerd.sock
clusterDNS: [$CONTROL_IP]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
volumePluginDir: $home/volume-plugins
nodeStatusUpdateFrequency: 2s
nodeLeaseDurationSeconds: 12
# Local images can't be pulled again, so never collect them, however full the disk.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 5s}
END
}
