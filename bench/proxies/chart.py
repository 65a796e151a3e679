"""A bar chart, as SVG."""


def render_bar_chart(title: str, values: dict[str, float]) -> str:
    """Render `values` as SVG. An outlier's bar is truncated and marked with an arrow."""
    ordered = sorted(values.items(), key=lambda item: item[1])
    scale = 400 / ordered[max(0, len(ordered) - 2)][1]
    parts = [f'<rect width="100%" height="100%" fill="#fff"/><text x="12" y="24" font-weight="bold">{title}</text>']
    for row, (name, value) in enumerate(ordered):
        y, width = 40 + 30 * row, min(value * scale, 470)
        colour = "#1f6feb" if name == "Outgate" else "#9aa4af"
        parts.append(f'<text x="96" y="{y + 16}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="104" y="{y}" width="{width:.0f}" height="22" fill="{colour}"/>')
        parts.append(
            f'<text x="{110 + width:.0f}" y="{y + 16}">{"&#8594; " * (value * scale > 470)}{value:,.0f}</text>'
        )
    size = f'width="660" height="{46 + 30 * len(ordered)}"'
    font = 'font-family="sans-serif" font-size="14"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>\n'
