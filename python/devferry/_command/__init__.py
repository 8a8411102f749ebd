"""The `devferry` command. Each subcommand gathers a report, which is printed as text or JSON."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from enum import IntEnum

from devferry._command import files, machine
from devferry._command.terminal import printable
from devferry._errors import Error, FormatError
from devferry._stores import parse_size


class Status(IntEnum):
    OK = 0
    BAD_FILE = 1
    USAGE = 2
    FAILED = 3
    INTERRUPTED = 128 + signal.SIGINT
    BROKEN_PIPE = 128 + signal.SIGPIPE


def _mebibytes(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text) << 20


def _size(text: str) -> int:
    try:
        return int(parse_size(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
    )
    parser = argparse.ArgumentParser(
        prog="devferry",
        description="Look at this machine's devices, and check or export checkpoints.",
        epilog="Exit status: 0 success, 1 the file is damaged or no checkpoint, 2 bad arguments, "
        "3 a file or device cannot be used.",
        parents=[common],
    )
    parser.add_argument("--version", action="version", version=f"devferry {machine.version()}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=[common])

    info = add("info", "list the devices and their kinds, and why a back end is missing")
    info.set_defaults(gather=lambda _: machine.info(), show=machine.show_info)

    inspect = add("inspect", "show a checkpoint's tree, shapes, aliasing and sizes")
    inspect.set_defaults(gather=lambda given: files.inspect(given.file), show=files.show_contents)
    verify = add("verify", "read a whole checkpoint and check it against its checksums")
    verify.set_defaults(gather=lambda given: files.verify(given.file), show=files.show_verdict)
    readable = "the path or URL of a safetensors file, a shard index, or a folder of shards"
    for command in (inspect, verify):
        command.add_argument("file", metavar="FILE", help=readable)

    export = add("export", "write a checkpoint's arrays as plain safetensors, for other readers")
    export.add_argument("source", metavar="SRC", help=readable)
    export.add_argument("destination", metavar="DST", help="a *.safetensors file, or a folder")
    export.add_argument(
        "--select",
        action="append",
        metavar="NAME",
        help="a dotted name to export; may be repeated. With one branch, the names start below it",
    )
    export.add_argument("--dtype", help="the type for floating-point arrays, such as bfloat16")
    export.add_argument(
        "--max-shard-size", type=_size, metavar="SIZE", help="write shards of at most, say, 5GB"
    )
    export.add_argument("--no-verify", action="store_true", help="skip the source's checksums")
    export.set_defaults(gather=files.export, show=files.show_export)

    bench = add("bench", "measure this machine's transfer rates")
    bench.add_argument(
        "--device", action="append", metavar="SPEC", help="may be repeated (default: all)"
    )
    bench.add_argument(
        "--size", type=_mebibytes, default="64", metavar="MIB", help="of a transfer (default: 64)"
    )
    bench.set_defaults(
        gather=lambda given: machine.bench(given.device, given.size), show=machine.show_rates
    )
    return parser


def _run(given: argparse.Namespace) -> Status:
    as_json = getattr(given, "json", False)
    try:
        report = given.gather(given)
    except (Error, OSError, MemoryError, ImportError, TypeError, ValueError) as error:
        if as_json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"devferry: {printable(str(error))}", file=sys.stderr)
        if isinstance(error, FormatError):
            return Status.BAD_FILE
        return Status.USAGE if isinstance(error, TypeError | ValueError) else Status.FAILED
    if as_json:
        print(json.dumps({"ok": True, **report}, indent=2))
    else:
        for line in given.show(report):
            print(printable(line.rstrip(" ")))
    sys.stdout.flush()
    return Status.OK


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        return int(_run(given))
    except KeyboardInterrupt:
        return int(Status.INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout again at exit. Redirect it so that this flush cannot fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(Status.BROKEN_PIPE)
