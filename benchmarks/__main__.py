import argparse
import multiprocessing
import os
import platform
import warnings

import torch

from . import (
    cache,
    corpora,
    device,
    everyday,
    last_release,
    library_threads,
    loader,
    long_runs,
    memory,
    operations,
    padding,
    photos,
    planted_faults,
    ranks,
    records,
    regression,
    small_batches,
    storage,
    streams,
    survey,
    tuning,
    variants,
    worker_memory,
    workloads,
)

SECTIONS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        photos,
        loader,
        everyday,
        long_runs,
        ranks,
        corpora,
        streams,
        records,
        variants,
        small_batches,
        storage,
        tuning,
        cache,
        library_threads,
        memory,
        worker_memory,
        operations,
        regression,
        last_release,
        padding,
        survey,
        planted_faults,
        device,
    )
}


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="\n".join(f"{name}: {module.__doc__}" for name, module in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="all, if none is given")
    parser.add_argument("--workloads", nargs="+", choices=[*workloads.ALL, *everyday.ALL])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each timed run")
    parser.add_argument("--no-peers", action="store_true", help="compare with stock alone")
    parser.add_argument("--chart", metavar="PNG", help="draw the loader section there")
    parser.add_argument(
        "--matrix-size", type=int, default=4096, help="of the device section's step"
    )
    options = parser.parse_args()
    for name in options.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name!r}. Choose from {', '.join(SECTIONS)}.")
    warnings.filterwarnings("ignore", "Named tensors and all")
    torch.set_num_threads(1)
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    for name in options.sections or SECTIONS:
        # The libraries and the memory that one section leaves behind would slow the next.
        process = multiprocessing.get_context("fork").Process(
            target=SECTIONS[name].run, args=(options,)
        )
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"The section {name} has failed.")


if __name__ == "__main__":
    main()
