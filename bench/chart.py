"""The comparison as bars, with a whisker from the slowest round to the fastest."""

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"affidavit": "#1f6feb", "langgraph": "#8c959f", "dbos": "#c4cbd3"}


def draw(rows, path):
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(1.6 + 2.6 * len(workloads), 2.9), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for panel, workload in zip(panels, workloads, strict=True):
        _draw_panel(panel, workload, [row for row in rows if row["workload"] == workload])
    panels[0].invert_yaxis()
    figure.supxlabel("steps a second (median, and the range of the rounds)", fontsize=10)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(panel, workload, rows):
    medians = [row["median"] for row in rows]
    below = [row["median"] - min(row["samples"]) for row in rows]
    above = [max(row["samples"]) - row["median"] for row in rows]
    bars = panel.barh(
        [f"{row['engine']}, {row['setting']}" for row in rows],
        medians,
        xerr=[below, above],
        color=[COLOURS[row["engine"]] for row in rows],
        error_kw={"linewidth": 1},
    )
    panel.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4, fontsize=9)
    panel.set(title=workload, xticks=[], xlim=(0, 1.3 * max(max(row["samples"]) for row in rows)))
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
