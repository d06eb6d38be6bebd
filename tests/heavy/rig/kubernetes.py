"""A real Kubernetes API server on a rig's controller. It has no kubelet and no controllers."""

import json

from tests.heavy.rig.cluster import CONTROLLER, wait_until

PORT = 6443


def start_api_server(rig, tokens):
    """`tokens` maps a token to its user. Each gets a kubeconfig of that name, and `admin` is the default."""
    rig.env = {name: value for name, value in rig.env.items() if not name.lower().endswith("_proxy")}
    rig.env |= {"HOME": str(rig.folder), "KUBECONFIG": str(rig.folder / "admin")}
    users = {"admin": "admin,1,system:masters", **tokens}
    (rig.folder / "tokens.csv").write_text("".join(f"{token},{user}\n" for token, user in users.items()))
    rig.run(CONTROLLER, ["ssh-keygen", "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", "key"], check=True)
    rig.start(CONTROLLER, ["etcd", "--unsafe-no-fsync"], log=rig.folder / "etcd.log")
    server = [
        *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=certificates"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24"),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key", "--allow-privileged"),
        *("--service-account-issuer=rig", f"--advertise-address={rig.address[CONTROLLER]}"),
    ]
    rig.start(CONTROLLER, server, log=rig.folder / "apiserver.log")
    cluster = {
        "server": f"https://{rig.address[CONTROLLER]}:{PORT}",
        "certificate-authority": "certificates/apiserver.crt",
    }
    for token in users:
        config = {
            "clusters": [{"name": "rig", "cluster": cluster}],
            "users": [{"name": "rig", "user": {"token": token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
            "current-context": "rig",
        }
        (rig.folder / token).write_text(json.dumps(config))
    wait_until(lambda: kubectl(rig, "get", "namespace", "default", check=False).returncode == 0, "the server", 180)


def kubectl(rig, *arguments, check=True):
    return rig.run(CONTROLLER, ["kubectl", *arguments], check=check)


def get(rig, *what):
    return json.loads(kubectl(rig, "get", *what, "--output=json").stdout)


def apply(rig, *objects):
    (rig.folder / "objects.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    kubectl(rig, "apply", "--validate=strict", "-f", "objects.json")


def pod_command(rig, name, template, node):
    """Make a pod on `node`, and return its container's command as a kubelet would run it: with the pod's own token.

    The volumes become folders of the rig: /var/lib/accelsmoke is `state`, and /results is `results`.
    """
    spec = {**template["spec"], "nodeName": node}
    apply(rig, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    account = rig.folder / "accounts" / name
    account.mkdir(parents=True)
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={name}"]
    (account / "token").write_text(kubectl(rig, "create", "token", spec["serviceAccountName"], *bound).stdout)
    (account / "ca.crt").write_text((rig.folder / "certificates/apiserver.crt").read_text())

    (container,) = spec["containers"]
    # Only spec.nodeName comes by reference, and the server leaves an empty value out.
    variables = {each["name"]: node if "valueFrom" in each else each.get("value", "") for each in container["env"]}
    variables |= {"KUBERNETES_SERVICE_HOST": rig.address[CONTROLLER], "KUBERNETES_SERVICE_PORT": PORT}
    variables["ACCELSMOKE_STATE"] = rig.folder / "state"
    words = [word.replace("=/results/", f"={rig.folder}/results/") for word in container["command"] + container["args"]]
    place = "/run/secrets/kubernetes.io/serviceaccount"
    mount = f'mkdir -p {place} && mount --bind "$0" {place} && exec "$@"'
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        mount,
        account,
        "env",
        *(f"{k}={v}" for k, v in variables.items()),
        *words,
    ]
