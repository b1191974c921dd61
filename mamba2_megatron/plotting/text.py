"""Users' names in a figure."""


def literal(text: str) -> str:
    """matplotlib reads what stands between two dollars as TeX."""
    return text.replace("$", r"\$")
