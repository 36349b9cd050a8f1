"""Named batches against stock DataLoader's plain ones, beside other loaders."""

import statistics
import sys
from functools import partial

from . import contenders, measure, workloads

MUST_REACH = {"images": 7, "mri": 7, "fields": 11, "tokens": 9}


def run(options):
    makers = {"stock": contenders.stock, "namedloader": contenders.ours}
    if not options.no_peers:
        makers |= {
            "our threads": partial(contenders.ours, carrier="plain", worker_method="thread"),
            "stock, no workers": partial(contenders.stock, num_workers=0),
            "workaround": contenders.workaround,
            **contenders.installed_peers(),
        }
    speeds, rows = {}, {"speed": [], "cpu": [], "memory": []}
    for name, workload in workloads.chosen(options, workloads.ALL).items():
        print(f"measuring {name}", file=sys.stderr)
        bound = {key: partial(make, workload) for key, make in makers.items()}
        runs = measure.side_by_side(bound, options.rounds, options.seconds)
        speeds[name] = {key: measure.ratio(runs, key, "stock") for key in makers}
        stock_rate = statistics.median(run.rate for run in runs["stock"])
        limit = contenders.limit(workload, 1) / stock_rate if name in MUST_REACH else "-"
        extras = [limit, MUST_REACH.get(name, "-"), round(stock_rate)]
        rows["speed"].append([name, *speeds[name].values(), *extras])
        cpu = [statistics.median(run.cpu for run in runs[key]) * 1e3 for key in makers]
        rows["cpu"].append([name, *cpu])
        rows["memory"].append([name, *[measure.peak_memory(m) >> 20 for m in bound.values()]])
    header = ["workload", *makers]
    extras = ["limit", "must reach", "stock/s"]
    measure.print_table("Batches a second, over stock's", header + extras, rows["speed"])
    measure.print_table("CPU milliseconds for each batch", header, rows["cpu"])
    measure.print_table("Peak MiB beyond the dataset", header, rows["memory"])
    if options.chart:
        draw(speeds, options.chart)


def draw(speeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    loaders = [name for name in next(iter(speeds.values())) if name != "stock"]
    width = 0.85 / len(loaders)
    for i, loader in enumerate(loaders):
        places = [at + (i - (len(loaders) - 1) / 2) * width for at in range(len(speeds))]
        bars = axes.bar(places, [row[loader] for row in speeds.values()], width, label=loader)
        axes.bar_label(bars, fmt="%.1f", fontsize=6)
    axes.axhline(1, color="black", linewidth=0.8, linestyle=":", label="stock DataLoader")
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.set_ylabel("batches a second, over stock's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
