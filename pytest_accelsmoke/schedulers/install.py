"""Writes the hooks and the site file for one scheduler, and says what is left for the administrator to do."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text, write_atomically
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.schedulers.base import SchedulerError
from pytest_accelsmoke.schedulers.node_folder import DEFAULT_STATE
from pytest_accelsmoke.schedulers.policy import YES
from pytest_accelsmoke.schedulers.slurm_config import SlurmConfig, config_findings, lines_to_add

DEFAULT_PREFIX, SYSTEM_SITE_FILE = Path("/opt/accelsmoke"), Path("/etc/accelsmoke/site.conf")
HOOK = "accelsmoke-hook"
FILES = {
    "slurm": ("slurm/prolog", "slurm/epilog", "slurm/health-check"),
    "systemd": ("systemd/accelsmoke.service", "systemd/accelsmoke.timer", "prometheus/alerts.yml"),
    "node-problem-detector": ("kubernetes/node-problem-detector.json",),
}

_NEW_POLICY = {"ACCELSMOKE_REPORT_ONLY": "yes", "ACCELSMOKE_MAX_RESUMES": "2", "ACCELSMOKE_MAX_DRAINED": "10%"}
_DEFAULT_SECONDS = 120
_MAX_SITE_BYTES = 2**20


@dataclass
class Installation:
    site_file: Path
    written: list[Path] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # What to do, and the lines to type or add for it.
    steps: dict[str, list[str]] = field(default_factory=dict)


def install(target: str, prefix: Path | None) -> Installation:
    """With a `prefix`, nothing is written outside it, now or by the hooks."""
    folder = Path(os.path.abspath(prefix or DEFAULT_PREFIX))  # noqa: PTH100  A link in it must stay a link.
    # slurm.conf, a unit and the detector's JSON would each need quoting of their own.
    if not re.fullmatch(r"[\w/.+@,=:~ -]+", str(folder)):
        raise InputError(f"--prefix: a scheduler cannot be given {folder}; use letters, digits and /._-")
    # An older installation may have only the site file beside the hook.
    is_beside = prefix is not None or ((folder / "site.conf").exists() and not SYSTEM_SITE_FILE.exists())
    result = Installation(folder / "site.conf" if is_beside else SYSTEM_SITE_FILE)
    state = folder / "state" if prefix else Path(DEFAULT_STATE)

    # The site file first: a hook without one would find no Python, or somebody else's settings.
    _write_unless_present(result.site_file, _new_site_file(state), result)
    for name in (HOOK, *FILES[target]):
        text = _filled_in(name, folder)
        if text.startswith("#!"):
            _write(folder / name, text, 0o755, result)
        else:
            _write_unless_present(folder / name, text, result)

    site = read_text(result.site_file, _MAX_SITE_BYTES)
    result.findings += _site_findings(result, site)
    result.steps["Try the hook. It prints the verdict line, and drains nothing:"] = [
        shlex.join([str(folder / HOOK), "periodic"])
    ]
    if target == "slurm":
        _add_slurm_steps(result, folder / "slurm", site)
    elif target == "systemd":
        units = [str(folder / name) for name in FILES[target][:2]]
        result.steps["Set node-exporter's textfile folder in the service, then start the timer:"] = [
            shlex.join(["cp", *units, "/etc/systemd/system/"]),
            "systemctl enable --now accelsmoke.timer",
        ]
        result.steps["Add to Prometheus's rule_files:"] = [str(folder / FILES[target][2])]
    else:
        monitor = f"--config.custom-plugin-monitor={folder / FILES[target][0]}"
        result.steps["Add to node-problem-detector's options:"] = [shlex.quote(monitor)]
    if _setting(site, "ACCELSMOKE_REPORT_ONLY").lower() in YES:
        result.steps[f"The hooks only report. Read a week of their records, then change {result.site_file}:"] = [
            shlex.join(["accelsmoke", "history", _setting(site, "ACCELSMOKE_STATE") or DEFAULT_STATE]),
            "ACCELSMOKE_REPORT_ONLY=no",
        ]
    return result


def deploy_folder() -> Path:
    """Return the deploy files: a wheel has them in this package, and a checkout at its top."""
    packaged = Path(__file__).with_name("deploy")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "deploy"


def _filled_in(name: str, folder: Path) -> str:
    text = (deploy_folder() / name).read_text(encoding="utf-8")
    hook = str(folder / HOOK)
    text = text.replace(f"ExecStart={DEFAULT_PREFIX / HOOK}", f"ExecStart={shlex.quote(hook)}")
    return text.replace(f'"{DEFAULT_PREFIX / HOOK}"', f'"{hook}"')


def _new_site_file(state: Path) -> str:
    text = (deploy_folder() / "site.conf").read_text(encoding="utf-8")
    settings = {"ACCELSMOKE_PYTHON": sys.executable, "ACCELSMOKE_STATE": str(state), **_NEW_POLICY}
    return re.sub(
        rf"^({'|'.join(settings)})=.*$",
        lambda match: f"{match[1]}={shlex.quote(settings[match[1]])}",
        text,
        flags=re.MULTILINE,
    )


def _write_unless_present(path: Path, text: str, result: Installation) -> None:
    """Leave a file that the site may have edited as it is, and put today's version beside it."""
    if os.path.lexists(path):
        result.kept.append(path)
        if read_text(path, _MAX_SITE_BYTES) == text:
            return
        path = path.with_name(f"{path.name}.new")
    _write(path, text, 0o644, result)


def _write(path: Path, text: str, mode: int, result: Installation) -> None:
    """Slurm drains a node whose prolog it cannot run, so a script is never in place without its mode."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        write_atomically(draft, text)
        draft.chmod(mode)
        draft.replace(path)
    except (InputError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rpartition(": ")[2]
        raise InputError(f"cannot write {path}: {cause}; run as root, or name a folder with --prefix") from None
    result.written.append(path)


def _setting(site: str, name: str) -> str:
    """Return a plain setting of a site file, without running the file."""
    values = re.findall(rf"""^\s*(?:export\s+)?{name}=(?:"([^"]*)"|'([^']*)'|(\S*))""", site, re.MULTILINE)
    return "".join(values[-1]) if values else ""


def _site_findings(result: Installation, site: str) -> list[Finding]:
    findings = []
    if result.site_file != SYSTEM_SITE_FILE and SYSTEM_SITE_FILE.exists():
        message = f"another site file comes first: the hooks read {SYSTEM_SITE_FILE}, not {result.site_file}"
        findings.append(Finding("site-file", "warn", "environment", message, "Remove one of them.", "configure"))
    if result.site_file in result.kept and _setting(site, "ACCELSMOKE_REPORT_ONLY").lower() not in YES:
        message = f"the hooks will drain nodes: {result.site_file} was kept as it is, and is not in report-only mode"
        fix = "To watch first, set ACCELSMOKE_REPORT_ONLY=yes in it."
        findings.append(Finding("site-file", "note", "environment", message, fix, "none"))
    return findings


def _add_slurm_steps(result: Installation, scripts: Path, site: str) -> None:
    seconds = _setting(site, "ACCELSMOKE_SECONDS")
    whole_node = _setting(site, "ACCELSMOKE_WHOLE_NODE").lower() in YES
    try:
        config = SlurmConfig.read()
    except SchedulerError as error:
        config = SlurmConfig("")
        fix = "Keep the flags that slurm.conf already has, and run this again where scontrol works."
        message = f"Slurm's settings were not checked: {error}"
        result.findings.append(Finding("slurm-setting", "note", "environment", message, fix, "retry"))
    else:
        limit = int(seconds) if re.fullmatch("[0-9]{1,6}", seconds) else _DEFAULT_SECONDS
        result.findings += config_findings(config, scripts, limit, whole_node)
    if lines := lines_to_add(config, scripts):
        title = "Once every node has these files, set this in slurm.conf, and restart slurmctld and each slurmd:"
        result.steps[title] = lines
