"""Results as SVG bar charts. Longer is faster."""

from collections.abc import Sequence
from statistics import geometric_mean
from xml.sax.saxutils import escape

from results import Result

LABELS, BARS, NOTES, BAR, GAP, TOP = 380, 350, 250, 14, 10, 56
KILN, PEER, FLOOR = "#d9530f", "#8c959f", "#24292f"
SMALL = 'font-size="9" fill="#57606a"'
HALO = 'stroke="white" stroke-width="4" paint-order="stroke"'  # where a note crosses the dashed line
TITLES = {
    "conv": "Sparse convolution",
    "clifford": "Clifford layers",
    "lgatr": "L-GATr's layers",
    "gdn2": "Gated DeltaNet-2",
    "event": "Event-driven synapses",
    "gemm": "Matrix products",
    "fuse": "Fused expressions",
}


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def bar(y: int, share: float, colour: str, note: str) -> str:
    box = f'<rect x="{LABELS}" y="{y}" width="{BARS * share:.1f}" height="{BAR - 2}" fill="{colour}"/>'
    return box + text(LABELS + BARS * share + 5, y + BAR - 4, note, HALO)


def label(y: int, words: str, attributes: str = "") -> str:
    return text(LABELS - 8, y + BAR - 4, words, f'text-anchor="end" {attributes}')


def rule(share: float, top: int, bottom: int) -> str:
    return f'<path d="M{LABELS + BARS * share:.1f} {top}V{bottom}" stroke="{FLOOR}" stroke-dasharray="3"/>'


def page(title: str, subtitle: str, height: int, parts: Sequence[str]) -> str:
    width = LABELS + BARS + NOTES
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
    head += 'font-family="sans-serif" font-size="11">\n<rect width="100%" height="100%" fill="white"/>'
    heading = text(10, 22, title, 'font-size="15" font-weight="bold"'), text(10, 40, subtitle)
    return "\n".join([head, *heading, *parts, "</svg>\n"])


def of_family(family: str, card: str, results: Sequence[Result]) -> str:
    """Each contender's share of the speed at the floor. That may pass 1, where data stays in L2 or cuBLAS is beaten."""
    most = max(1, *(r["floor"] / time for r in results for time in (r["kiln"], *r["peers"].values())))
    y, parts = TOP, []
    for result in results:
        parts.append(label(y, result["case"]))
        for name, time in {"Kiln": result["kiln"], **result["peers"]}.items():
            parts.append(
                bar(y, result["floor"] / time / most, KILN if name == "Kiln" else PEER, f"{name}, {time:.1f} µs")
            )
            y += BAR
        y += GAP
    subtitle = f"Speed on {card}. The dashed line is the floor: the least bytes at a copy's rate, or FLOPs at cuBLAS's."
    return page(TITLES.get(family, family), subtitle, y, [rule(1 / most, TOP - 4, y - GAP), *parts])


def headline(card: str, results: Sequence[Result]) -> str:
    """Each family's speed-up over the fastest peer of each case."""
    families: dict[str, list[Result]] = {}
    for result in results:
        if result["peers"]:
            families.setdefault(result["family"], []).append(result)
    ratios = {family: [min(r["peers"].values()) / r["kiln"] for r in own] for family, own in families.items()}
    most = max([1, *map(geometric_mean, ratios.values())])
    y, parts = TOP, list[str]()
    for family, found in ratios.items():
        note = f"{geometric_mean(found):.2f}×, and {min(found):.2f}× at worst"
        peers = dict.fromkeys(name.split(",")[0] for result in families[family] for name in result["peers"])
        parts += label(y, TITLES.get(family, family), 'font-weight="bold"'), label(y + BAR, "; ".join(peers), SMALL)
        parts.append(bar(y + BAR // 2, geometric_mean(found) / most, KILN, note))
        y += 2 * BAR + GAP
    subtitle = f"Geometric means over the cases, on {card}. The dashed line is a tie."
    return page("Kiln's speed-up over the fastest peer", subtitle, y, [*parts, rule(1 / most, TOP - 4, y - GAP)])
