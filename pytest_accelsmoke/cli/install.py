"""`accelsmoke install`: the hooks and the site file for a scheduler."""

from pathlib import Path

from pytest_accelsmoke.cli.common import Parser, print_findings, print_json
from pytest_accelsmoke.results import SEVERITY_ORDER
from pytest_accelsmoke.schedulers.install import DEFAULT_PREFIX, FILES, SYSTEM_SITE_FILE, install


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    result = install(options.target, options.prefix)
    findings = sorted(result.findings, key=lambda finding: SEVERITY_ORDER[finding.severity])
    if options.json:
        print_json(
            {
                "findings": [vars(finding) for finding in findings],
                "site_file": str(result.site_file),
                "written": [str(path) for path in result.written],
                "kept": [str(path) for path in result.kept],
                "steps": [{"step": step, "lines": lines} for step, lines in result.steps.items()],
            }
        )
        return 0
    print(*(f"wrote {path}" for path in result.written), *(f"kept  {path}" for path in result.kept), sep="\n")
    if findings:
        print()
        print_findings(findings)
    for number, (step, lines) in enumerate(result.steps.items(), 1):
        print(f"\n{number}. {step}", *(f"    {line}" for line in lines), sep="\n")
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke install",
        description="Write the hooks and the site file, with this Python filled in, and print what is left to do.",
        epilog="A new site file starts in report-only mode. One that is already there is never changed.",
    )
    parser.add_argument("target", choices=FILES, type=str.lower, help="what will run the hooks")
    parser.add_argument(
        "--prefix",
        type=Path,
        metavar="DIR",
        help=f"keep everything in DIR (default: the hooks in {DEFAULT_PREFIX}, the settings in {SYSTEM_SITE_FILE})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    return parser
