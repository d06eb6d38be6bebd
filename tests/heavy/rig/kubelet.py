"""A real kubelet and containerd beside the API server, with the controllers and the scheduler that a chart needs.

The rig must have a user namespace, so that the kubelet can change neither the machine's cgroups nor its kernel's
settings. The one image is nearly empty: every container sees this machine's programs through read-only mounts.
"""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.heavy.rig.cluster import CONTROLLER, wait_until
from tests.heavy.rig.kubernetes import PORT, kubectl

IMAGE = "rig.test/job:1"
SERVICE_ADDRESS = "10.96.0.1"

_SOURCE = Path(__file__).parents[3]
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", base_runtime_spec = "{folder}/spec.json" }}
"""
_KUBELET = {
    "kind": "KubeletConfiguration",
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "featureGates": {"KubeletInUserNamespace": True},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    **dict.fromkeys(("cgroupsPerQOS", "failSwapOn", "localStorageCapacityIsolation", "makeIPTablesUtilChains"), False),
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "resolvConf": "",
}


def start_kubelet(rig):
    """Make the controller a node, under its own name."""
    private = "for each in /var/lib /var/log /usr/libexec; do mount -t tmpfs tmpfs $each; done"
    read_only = "for each in $(findmnt -nl -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro $each; done"
    # In place of kube-proxy.
    redirect = f"ip daddr {SERVICE_ADDRESS} tcp dport 443 dnat to {rig.address[CONTROLLER]}:{PORT}"
    service = f"nft 'table ip service {{ chain incoming {{ type nat hook prerouting priority 0; {redirect}; }}; }}'"
    rig.run(CONTROLLER, f"set -e; mount --make-rshared /; {private}; {read_only}; {service}", check=True)

    _configure_containerd(rig)
    rig.start(CONTROLLER, ["containerd", "--config=containerd.toml"], log=rig.folder / "containerd.log")
    load = ["ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", _image(rig.folder)]
    wait_until(lambda: rig.run(CONTROLLER, load).returncode == 0, f"containerd (see {rig.folder})")

    (rig.folder / "kubelet.json").write_text(json.dumps(_KUBELET))
    alone = ["--leader-elect=false", "--secure-port=0"]
    controllers = "--controllers=daemonset,job,serviceaccount,root-ca-cert-publisher,nodelifecycle"
    for program, *options in (
        ["kubelet", "--config=kubelet.json", f"--node-ip={rig.address[CONTROLLER]}"],
        ["kube-controller-manager", *alone, controllers, "--root-ca-file=certificates/apiserver.crt"],
        ["kube-scheduler", *alone],
    ):
        rig.start(CONTROLLER, [program, "--kubeconfig=admin", *options], log=rig.folder / f"{program}.log")
    is_ready = ["wait", "--for=condition=Ready", f"node/{CONTROLLER}"]
    wait_until(lambda: kubectl(rig, *is_ready, check=False).returncode == 0, f"the kubelet (see {rig.folder})", 180)


def _configure_containerd(rig):
    plugins = Path(shutil.which("containerd")).parents[1] / "lib/cni"
    (rig.folder / "containerd.toml").write_text(_CONTAINERD.format(image=IMAGE, plugins=plugins, folder=rig.folder))
    addresses = {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": f"{SERVICE_ADDRESS}/32"}]}
    (rig.folder / "cni").mkdir()
    network = {"cniVersion": "0.4.0", "name": "rig", "plugins": [{"type": "ptp", "ipam": addresses}]}
    (rig.folder / "cni/rig.conflist").write_text(json.dumps(network))
    spec = json.loads(subprocess.run(["ctr", "oci", "spec"], capture_output=True, check=True).stdout)
    spec["process"].pop("rlimits", None)
    for folder in sorted({"/usr", sys.base_prefix, sys.prefix, str(_SOURCE)}):
        spec["mounts"].append({"destination": folder, "source": folder, "type": "bind", "options": ["rbind", "ro"]})
    (rig.folder / "spec.json").write_text(json.dumps(spec))


def _image(folder):
    """Return an archive of an image whose one program waits for ever, as a pod's sandbox must."""
    source = b"#include <unistd.h>\nint main(void) { for (;;) pause(); }"
    subprocess.run(["gcc", "-static", "-x", "c", "-o", folder / "pause", "-"], input=source, check=True)
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(folder / "pause", "pause")
        # The first few are links into /usr.
        for path in filter(Path.exists, map(Path, ("/bin", "/lib", "/lib64", "/tmp", "/etc/passwd"))):
            archive.add(path, recursive=False)
    config = {
        "os": "linux",
        "architecture": subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip(),
        "config": {"Entrypoint": ["/pause"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    contents = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    with tarfile.open(folder / "image.tar", "w") as archive:
        for name, content in {**contents, "layer.tar": layer.getvalue()}.items():
            (folder / name).write_bytes(content)
            archive.add(folder / name, name)
    return folder / "image.tar"
