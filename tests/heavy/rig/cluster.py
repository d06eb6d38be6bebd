"""Hosts in namespaces of their own, joined by a bridge. They reach no outside network, and die with the rig.

with Rig(tmp_path, ["n1", "n2"], dead=["n3"]) as rig:
    rig.start_sshd("n1", "n2")
    rig.run("ctl", "ssh n1 hostname")               # a CompletedProcess, with text
    job = rig.start("n2", ["torchrun", ...])        # a Popen; stderr joins stdout
    rig.cut_link("n1", "n2")                        # and rig.mend_links()
    (rig.disk("n1") / "shard").write_text("...")    # n1 alone sees it, as rig.local / "shard"

Each host has its own name, its own `eth0` and its own `rig.local`. All other files are shared.
"""

import os
import shlex
import subprocess
import time
from pathlib import Path

CONTROLLER = "ctl"


def wait_until(condition, what, timeout=60):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.2)
    return result


class Rig:
    def __init__(self, folder, nodes, dead=(), user_namespace=False):
        """A `dead` host has a name and an address, at which nothing answers.

        With `user_namespace`, the rig's root has no power over the machine's kernel, and cannot make device files.
        """
        self._user = ["--user"] * user_namespace
        self.folder = Path(folder) / "rig"
        self.local = self.folder / "local"
        self.nodes = list(nodes)
        self.address = {host: f"10.77.0.{index}" for index, host in enumerate([CONTROLLER, *nodes, *dead], 1)}
        self.env = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        self._holders = {}
        self._processes = []

    def __enter__(self):
        try:
            self._make_controller()
            for node in self.nodes:
                self._make_node(node)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        # The controller's holder is process 1 of the rig: when it ends, the kernel kills all that was started.
        for holder in self._holders.values():
            holder.stdin.close()
        for process in [*self._processes, *self._holders.values()]:
            with process:
                process.wait(timeout=60)

    def disk(self, host):
        """The folder that `host` sees as `rig.local`."""
        return self.folder / "disks" / host

    def start(self, host, command, *, env=None, cwd=None, log=None):
        """Start a command (a list, or a line for the shell) with `env` added. Output is piped, or goes to `log`."""
        if log is None:
            return self._spawn(host, command, env, cwd, subprocess.PIPE, subprocess.STDOUT)
        with Path(log).open("a") as file:
            return self._spawn(host, command, env, cwd, file, subprocess.STDOUT)

    def run(self, host, command, *, env=None, cwd=None, timeout=120, check=False):
        process = self._spawn(host, command, env, cwd, subprocess.PIPE, subprocess.PIPE)
        stdout, stderr = process.communicate(timeout=timeout)
        if check and process.returncode:
            raise RuntimeError(f"{command} on {host} exited {process.returncode}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def cut_link(self, host, peer, keep_ports=()):
        """Drop all packets between two hosts, but for TCP to and from `keep_ports` (a rendezvous, say)."""
        kept = "".join(f"tcp {side} {port} accept; " for port in keep_ports for side in ("sport", "dport"))
        for here, there in ((host, peer), (peer, host)):
            name = f"from_{self.address[there].rpartition('.')[2]}"
            chain = f"type filter hook input priority 0; {kept}ip saddr {self.address[there]} drop;"
            self.run(here, ["nft", f"table ip cuts {{ chain {name} {{ {chain} }}; }}"], check=True)

    def mend_links(self):
        for host in self._holders:
            self.run(host, ["nft", "flush", "ruleset"], check=True)

    def start_sshd(self, *nodes, options=(), known=True):
        """Let any host `ssh` to these with no options. Each of `options` is a line for sshd's configuration."""
        for node in nodes:
            key = self._ssh_key(f"{node}_host_key")
            if known:
                with (self.folder / "known_hosts").open("a") as file:
                    file.write(f"{node},{self.address[node]} {key.with_suffix('.pub').read_text()}")
            config = self.folder / f"{node}_sshd_config"
            settings = [f"HostKey {key}", f"AuthorizedKeysFile {self._ssh_key('user_key')}.pub"]
            config.write_text("\n".join([*options, *settings, "StrictModes no", "UsePAM no", "PidFile none", ""]))
            log = self.folder / f"{node}_sshd.log"
            self.start(node, ["/usr/sbin/sshd", "-D", "-e", "-f", config], log=log)
            wait_until(lambda log=log: "Server listening" in log.read_text(), f"sshd on {node} (see {log})")

    def _ssh_key(self, name):
        key = self.folder / name
        if not key.exists():
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        return key

    def _spawn(self, host, command, env, cwd, stdout, stderr):
        words = ["sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
        processes = f"--pid=/proc/{self._holders[CONTROLLER].pid}/ns/pid_for_children"
        enter = [*self._enter(host, "--mount", "--net", "--uts"), processes, "env", f"--chdir={cwd or self.folder}"]
        process = subprocess.Popen(
            [*enter, *words],
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            text=True,
        )
        self._processes.append(process)
        return process

    def _enter(self, host, *namespaces):
        return ["nsenter", f"--target={self._holders[host].pid}", *self._user, *namespaces]

    def _make_controller(self):
        self.local.mkdir(parents=True)
        names = "".join(f"{address} {host}\n" for host, address in self.address.items())
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self.folder / "ssh_config").write_text(
            f"IdentityFile {self.folder}/user_key\nUserKnownHostsFile {self.folder}/known_hosts\n"
        )
        self._hold(
            CONTROLLER,
            ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"],
            "mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd /run/munge",
            "mount --bind hosts /etc/hosts",
            "if [ -e /etc/ssh/ssh_config ]; then mount --bind ssh_config /etc/ssh/ssh_config; fi",
            "ip link add eth0 type bridge",
        )
        self._bring_up(CONTROLLER)

    def _make_node(self, node):
        self._hold(node, [*self._enter(CONTROLLER, "--mount"), "unshare", "--net", "--mount", "--uts"])
        port = f"port{len(self._holders)}"
        cable = f"ip link add {port} up master eth0 type veth peer name eth0 netns {self._holders[node].pid}"
        subprocess.run([*self._enter(CONTROLLER, "--net"), *cable.split()], env=self.env, check=True)
        self._bring_up(node)

    def _bring_up(self, host):
        address = f"ip address add {self.address[host]}/24 dev eth0"
        self.run(host, f"ip link set lo up && {address} && ip link set eth0 up", check=True)

    def _hold(self, host, unshare, *setup):
        """Keep a host's namespaces alive for as long as this process holds the other end of a pipe."""
        self.disk(host).mkdir(parents=True)
        script = [
            f"cd {shlex.quote(str(self.folder))}",
            *setup,
            f"mount --bind disks/{host} local",
            f"hostname {host}",
            "echo up; cat; exit",
        ]
        is_unmapped = self._user and host == CONTROLLER
        if is_unmapped:
            unshare = ["unshare", "--user", "sh", "-c", 'echo; read -r mapped; exec "$@"', "-", *unshare]
        holder = self._holders[host] = subprocess.Popen(
            [*unshare, "bash", "-ec", "\n".join(script)], env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if is_unmapped:
            holder.stdout.readline()
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{holder.pid}/{name}").write_text("0 0 65536")
            holder.stdin.write(b"\n")
            holder.stdin.flush()
        if holder.stdout.readline() != b"up\n":
            raise RuntimeError(f"cannot make the namespaces of {host}: the rig needs root and iproute2")
