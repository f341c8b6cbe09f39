"""Text and durations, as they are shown to people."""


def inert(text: str, longest: int | None = None) -> str:
    """On one line, with control, bidirectional and invisible characters written as escapes."""
    if longest is not None and len(text) > longest:
        text = f"{text[: longest - 3]}..."
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def span_text(span: float) -> str:
    """To three figures."""
    if span < 0.9995:
        return f"{_figures(span * 1000)} ms"
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if span >= 2 * size:
            return f"{_figures(span / size)} {unit}"
    return f"{_figures(span)} s"


def _figures(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.3f}".rstrip("0").rstrip(".")
