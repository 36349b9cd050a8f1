"""The command line: ``python -m namedloader index FILES``, and ``survey FILES``."""

from __future__ import annotations

import argparse
import sys

from .sources.locations import location_of
from .sources.records import Records
from .surveys.run import survey

_MOST_LOCATED = 20
_SUMMARIES = {
    "index": "Index files ahead of time, so that Records opens them at once.",
    "survey": "Say what the records of some files hold, and which of them are wrong.",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m namedloader")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SUMMARIES.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "files", nargs="+", help="paths, folders, globs, brace patterns or URLs"
        )
        command.add_argument(
            "--cache", metavar="FOLDER", help="the folder that Records gets as cache="
        )
        if name == "survey":
            command.add_argument("--html", metavar="FILE", help="also write the report as a page")
            command.add_argument("--limit", type=int, help="read only the first so many records")
            command.add_argument("--workers", type=int, default=0, help="processes that read")
    return parser


def _survey(records: Records, options: argparse.Namespace) -> None:
    report = survey(records, limit=options.limit, num_workers=options.workers)
    print(report)
    places = {
        index: location_of(records, index)
        for index in report.bad[:_MOST_LOCATED]
        if isinstance(index, int)
    }
    if places:
        print("\nWhere they are, counting each file's records from 0:")
    for index, place in places.items():
        print(f"  sample {index} is record {place.record} of {place.file}")
    if options.html is not None:
        report.save(options.html)


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        records = Records(options.files, cache=options.cache)
        if options.command == "survey":
            _survey(records, options)
        else:
            print(f"{len(records):,} records are indexed.")
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The files that were finished will not be indexed again.")


if __name__ == "__main__":
    main()
