"""Draws each workload's ratio to its best peer."""


def draw(results, path):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.8 + 0.22 * len(results)), layout="constrained")
    ratios = [result.ratio for result in results]
    colours = ["#2a7f62" if ratio >= 1 else "#c0504d" for ratio in ratios]
    bars = axes.barh(range(len(results)), [r - 1 for r in ratios], left=1, color=colours)
    labels = [f"{result.ratio:.2f} ({result.best_peer})" for result in results]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*ratios, 1) / 2.2, max(ratios) * 2.2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The best peer's time over ours: above 1, we are faster")
    axes.set_ylim(len(results) - 0.3, -0.7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
