"""A picture in its two forms, and the markup that all pictures share.

Text takes the page's own colour and fills are translucent, so one picture suits every theme.
"""

import dataclasses
import html
from collections.abc import Iterable

BLUE, ORANGE, GREY = "#2f8fe0", "#e8890c", "#888888"
CHARACTER = 7.3  # pixels, in an SVG's font
MONOSPACE = "ui-monospace,Menlo,Consolas,monospace"


@dataclasses.dataclass(frozen=True, repr=False)
class Picture:
    """A notebook shows `html`, and `print` shows `text`. Get one from any function here.

    Attributes:
        html: a fragment with no script and nothing to fetch.
        text: with no control character but newline and tab.
    """

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.text


def element(tag: str, *children: str, **attributes: object) -> str:
    """Children are markup already. In an attribute's name, `_` stands for `-`."""
    pairs = "".join(
        f' {name.strip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    return f"<{tag}{pairs}>{''.join(children)}</{tag}>"


def figure(body: str, caption: str, key: Iterable[tuple[str, str]] = ()) -> str:
    """`body` above a caption, and a key of colours with their meanings."""
    parts = [html.escape(caption)]
    for colour, meaning in key:
        swatch = "display:inline-block;width:16px;height:9px;margin:0 5px 0 16px"
        parts += [element("span", style=f"{swatch};{highlight(colour)}"), html.escape(meaning)]
    # In another typeface, so that it is not read as more of the model's text.
    below = element("div", *parts, style="margin-top:8px;font:12px/1.6 sans-serif")
    # Without these classes, a notebook typesets whatever stands between two dollar signs.
    classes = "tex2jax_ignore mathjax_ignore"
    return element("div", body, below, class_=classes, style="padding:6px 0;overflow-x:auto")


def highlight(colour: str) -> str:
    """The CSS of coloured text. Its underline tells the colours apart in greyscale too."""
    line = "dotted" if colour == ORANGE else "solid"
    return f"background:{colour}44;border-bottom:2px {line} {colour}"


def svg(width: float, height: float, description: str, shapes: Iterable[str]) -> str:
    size = {"width": round(width), "height": round(height)}
    style = f"font:12px {MONOSPACE};display:block;max-width:none"
    return element(
        "svg", *shapes, **size, role="img", aria_label=description, fill="currentColor", style=style
    )


def label(x: float, y: float, text: str, anchor: str = "start", **attributes: object) -> str:
    """SVG text, whose middle is at `y`."""
    place = {"x": round(x, 1), "y": round(y + 4, 1)}
    return element("text", html.escape(text), **place, text_anchor=anchor, **attributes)


def box(x: float, y: float, width: float, height: float, **attributes: object) -> str:
    sizes = {"x": x, "y": y, "width": width, "height": height}
    return element("rect", **{name: round(size, 1) for name, size in sizes.items()}, **attributes)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
