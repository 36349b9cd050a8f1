"""The command line: ``python -m namedloader index FILES``."""

from __future__ import annotations

import argparse
import sys

from .sources.records import Records


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m namedloader")
    summary = "Index files ahead of time, so that Records opens them at once."
    index = parser.add_subparsers(dest="command", required=True).add_parser(
        "index", help=summary, description=summary
    )
    index.add_argument("files", nargs="+", help="paths, folders, globs, brace patterns or URLs")
    index.add_argument("--cache", metavar="FOLDER", help="the folder that Records gets as cache=")
    options = parser.parse_args(arguments)
    try:
        records = Records(options.files, cache=options.cache)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The files that were finished will not be indexed again.")
    print(f"{len(records):,} records are indexed.")


if __name__ == "__main__":
    main()
