"""`accelsmoke checkpoint verify|latest|diff|fit|merge`. Each action imports its own code, to start fast."""

import argparse
import contextlib
import math
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from pytest_accelsmoke.checkpoints.findings import by_importance
from pytest_accelsmoke.checkpoints.report import Report
from pytest_accelsmoke.cli.common import Parser, print_findings, print_json
from pytest_accelsmoke.dtypes import SHORT_NAMES, short_name
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.units import parse_size

_MERGE_DTYPES = ("fp32", "bf16", "fp16")
_PATH_HELP = "a file, an index, a tag folder or the folder above it"


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    if "numpy" not in sys.modules:
        # No matrix is multiplied here, and OpenBLAS's idle threads would spin on the cores that read the files.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Schedulers stop a job with SIGTERM. Taken as an interrupt, it leaves no draft and no rsync behind.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report: Report = options.run(options)
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    findings = by_importance(report.findings)
    if options.json:
        head = {"findings": [asdict(found) for found in findings], "ok": report.ok, "summary": report.summary}
        print_json(head | {"not_checked": report.not_checked} | report.details)
    elif options.run is _latest:
        _print_latest(report, findings)
    else:
        print_findings(findings)
        _print_table(report.table, sys.stdout)
        for entry in report.not_checked:
            print(f"not checked: {one_line(entry)}")
        print(one_line(report.summary))
    return 0 if report.ok else 1


def _verify(options: argparse.Namespace) -> Report:
    from pytest_accelsmoke.checkpoints.verify import verify

    staging = Path(f"{options.path.absolute().name}.staging")
    return _here_or_gathered(
        options, staging, lambda path, tag: verify(path, tag, options.quick, options.variant, options.allow_zeros)
    )


def _latest(options: argparse.Namespace) -> Report:
    from pytest_accelsmoke.checkpoints.resume.latest import latest

    return latest(options.path, options.quick, options.allow_zeros)


def _print_latest(report: Report, findings: list[Finding]) -> None:
    """A script reads the path from stdout, so all else goes to stderr, and the path's bytes are left as they are."""
    with contextlib.redirect_stdout(sys.stderr):
        print_findings(findings)
        for entry in report.not_checked:
            print(f"not checked: {one_line(entry)}")
    if report.ok:
        sys.stdout.buffer.write(os.fsencode(report.details["path"]) + b"\n")


def _diff(options: argparse.Namespace) -> Report:
    from pytest_accelsmoke.checkpoints.diff import DiffOptions, diff

    settings = DiffOptions(options.atol, options.rtol, options.keys_only, options.subset, options.tag, options.variant)
    return diff(options.a, options.b, settings)


def _fit(options: argparse.Namespace) -> Report:
    from pytest_accelsmoke.checkpoints.fit import fit

    return fit(options.path, options.model, options.config, options.tag, options.variant)


def _merge(options: argparse.Namespace) -> Report:
    from pytest_accelsmoke.checkpoints.merge import MergeOptions, merge
    from pytest_accelsmoke.checkpoints.output_folder import check_destination

    settings = MergeOptions(
        dtype=SHORT_NAMES.get(options.dtype),
        max_shard_bytes=options.max_shard_size,
        untie=options.untie,
        overwrite=options.overwrite,
        weights_only=options.weights_only,
        strip_prefix=options.strip_prefix,
        keep_prefix=options.keep_prefix,
        variant=options.variant,
        allow_zeros=options.allow_zeros,
        base=options.base,
    )
    staging = Path(f"{options.out.absolute()}.staging")
    if options.hosts is not None:  # Better now than after an hour's gather.
        check_destination(options.out, [options.path, options.staging or staging], options.overwrite)
    return _here_or_gathered(options, staging, lambda path, tag: merge(path, options.out, settings, tag))


def _here_or_gathered(
    options: argparse.Namespace, usual_staging: Path, command: Callable[[Path, str | None], Report]
) -> Report:
    if options.hosts is None:
        if options.staging or options.shards_per_host or options.lenient or options.ssh_option:
            raise InputError("--staging, --shards-per-host, --lenient and --ssh-option need --hosts")
        return command(options.path, options.tag)
    from pytest_accelsmoke.checkpoints.gather import GatherOptions, with_gathered

    gathering = GatherOptions(
        hosts=options.hosts,
        staging=options.staging or usual_staging,
        keep_staging=options.staging is not None,
        tag=options.tag,
        shards_per_host=options.shards_per_host,
        lenient=options.lenient,
        ssh_options=[f"-o{option}" for option in options.ssh_option],
    )
    stream = sys.stderr if options.json else sys.stdout
    return with_gathered(
        options.path, gathering, lambda rows: _print_table(rows, stream), lambda path: command(path, None)
    )


def _print_table(rows: list[tuple[str, ...]], stream: TextIO) -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), file=stream, flush=True)


def _parser() -> Parser:
    parser = Parser(prog="accelsmoke checkpoint", description="Checkpoint readiness, without loading the model.")
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def action(name: str, run: Callable[[argparse.Namespace], Report], purpose: str) -> Parser:
        own = actions.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        own.set_defaults(run=run)
        if run is not _latest:
            own.add_argument("--tag", help="the tag folder to take, in place of the one that `latest` names")
            own.add_argument("--variant", help="the weights to take where a folder has several, such as fp16")
        if run in (_verify, _latest, _merge):
            own.add_argument("--allow-zeros", action="store_true", help="accept weights that are all zero")
        own.add_argument("--json", action="store_true", help="print one JSON object")
        return own

    verify = action("verify", _verify, "find missing, damaged or mixed-up files, and NaN in the weights")
    verify.add_argument("path", metavar="PATH", type=_path, help=_PATH_HELP)
    verify.add_argument("--quick", action="store_true", help="read the indexes only")
    _add_host_options(verify, "NAME.staging here")

    latest = action("latest", _latest, "print the newest step of a run that is whole and resumable")
    latest.add_argument("path", metavar="RUN_FOLDER", type=_path, help="the folder that the job saves its steps into")
    latest.add_argument("--quick", action="store_true", help="read the indexes only, and so miss NaN")

    diff = action("diff", _diff, "compare the keys, shapes, dtypes and values of two checkpoints")
    diff.add_argument("a", metavar="A", type=_path, help=_PATH_HELP)
    diff.add_argument("b", metavar="B", type=_path, help="the same, in any format")
    diff.add_argument("--atol", "--tolerance", type=_tolerance, default=0.0, help="accepted difference (default 0)")
    diff.add_argument("--rtol", type=_tolerance, default=0.0, help="accepted on top of that, as a share of B's value")
    diff.add_argument("--keys-only", action="store_true", help="read no weights")
    diff.add_argument("--subset", action="store_true", help="accept that B has only some of A's keys")

    fit = action("fit", _fit, "tell whether a checkpoint loads into a model, and if not, why")
    fit.add_argument("path", metavar="PATH", type=_path, help=_PATH_HELP)
    fit.add_argument("--model", metavar="MODULE:FACTORY", help="builds the model; it is given the config's path")
    config_help = "a config, or the folder of an adapter's base model (default: the config.json beside the weights)"
    fit.add_argument("--config", "--base", metavar="PATH", type=_path, help=config_help)

    merge = action("merge", _merge, "join the shards of a checkpoint into a folder that from_pretrained loads")
    merge.add_argument("path", metavar="PATH", type=_path, help=_PATH_HELP)
    merge.add_argument("out", metavar="OUT", type=_path, help="the folder to make")
    merge.add_argument("--dtype", type=short_name, choices=_MERGE_DTYPES, help="default: fp32, unless quantized")
    merge.add_argument("--base", metavar="BASE", type=_path, help="add PATH, a LoRA adapter, to this base model")
    merge.add_argument("--max-shard-size", metavar="SIZE", type=_size, default="5GB", help="default: 5GB")
    merge.add_argument("--untie", action="store_true", help="store tied weights under each name; update the config")
    prefixes = merge.add_mutually_exclusive_group()
    prefixes.add_argument("--strip-prefix", metavar="PREFIX", help="take this off the keys, such as _orig_mod")
    prefixes.add_argument("--keep-prefix", action="store_true", help="leave a wrapper's prefix on the keys")
    merge.add_argument("--overwrite", "--force", action="store_true", help="replace an existing OUT")
    merge.add_argument("--weights-only", action="store_true", help="leave the optimizer's state unread and unchecked")
    _add_host_options(merge, "OUT.staging")
    return parser


def _add_host_options(parser: Parser, usual_staging: str) -> None:
    group = parser.add_argument_group("shards that each host wrote to its own disk")
    group.add_argument("--hosts", metavar="HOSTS", help="a node set, a comma list or a host file; PATH is on each")
    group.add_argument("--shards-per-host", metavar="N", type=_count, help="how many ranks each host must hold")
    group.add_argument("--lenient", action="store_true", help="go on past an odd host if the set is still complete")
    group.add_argument("--staging", metavar="DIR", type=_path, help=f"where to gather (default: {usual_staging})")
    group.add_argument("-o", "--ssh-option", metavar="NAME=VALUE", action="append", default=[], help="as for ssh -o")


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _size(text: str) -> int:
    with contextlib.suppress(InputError):
        if size := parse_size(text):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or 500MiB")


def _tolerance(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 99999")
    return int(text)
