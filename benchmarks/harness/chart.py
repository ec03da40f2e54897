"""An SVG chart: a group of bars for each finding, each group on its own linear scale."""

from collections.abc import Sequence
from html import escape

from benchmarks.harness.findings import Outcome
from benchmarks.harness.report import VERDICTS, number, result, target

WIDTH, LEFT, LONGEST, LINE = 860, 150, 540, 20


def chart(outcomes: Sequence[Outcome], caption: str) -> str:
    parts, y = [_text(16, 26, caption, 'fill="#57606a"')], 40
    for outcome in outcomes:
        for finding in outcome.findings:
            y += LINE
            parts.append(_text(16, y, finding.title, 'font-weight="bold"'))
            if finding.target is not None:
                verdict = f"{result(finding)}; {target(finding)}: {VERDICTS[finding.holds]}"
                colour = "#1a7f37" if finding.holds else "#cf222e"
                parts.append(_text(WIDTH - 16, y, verdict, f'text-anchor="end" fill="{colour}"'))
            most = max(max(values) for values in finding.samples.values())
            unit = LONGEST / most if most > 0 else 0
            for index, (side, values) in enumerate(finding.samples.items()):
                y += LINE
                median = finding.medians[side]
                low, length, high = (max(0, value) * unit for value in (min(values), median, max(values)))
                parts += [
                    _text(LEFT - 8, y, side, 'text-anchor="end"'),
                    f'<rect x="{LEFT}" y="{y - 12}" width="{max(length, 1):.1f}" height="14"'
                    f' fill="{"#afb8c1" if index else "#218bff"}"/>',
                    f'<path d="M{LEFT + low:.1f} {y - 5}H{LEFT + high:.1f}" stroke="#24292f"/>',
                    _text(round(LEFT + high + 8), y, f"{number(median)} {finding.unit}"),
                ]
            y += LINE // 2
        if outcome.error is not None:
            y += LINE
            parts.append(_text(16, y, f"{outcome.row}: failed", 'font-weight="bold" fill="#cf222e"'))
            y += LINE // 2
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + LINE}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="12" fill="#24292f">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
