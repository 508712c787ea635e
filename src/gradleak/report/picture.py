"""Bar charts as one picture, for TensorBoard."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from gradleak.report.bars import BarChart

# TensorBoard shows a picture at this width, and its scaling would make the text hard to read.
_WIDTH = 350
_MARGIN = 6
_ROW = 26
_BAR = 7
_LONGEST_LABEL = 40
# One byte a pixel is three times as fast to compress. The text's greys come first in the palette, and then the bars.
_INK = 0
_PAPER = 239
_DARKEST = 32

# The first save would import Pillow's formats, which in the middle of a run looks like growth and costs a snapshot.
Image.preinit()


def picture_of(charts: Sequence[BarChart]) -> Image.Image:
    font = ImageFont.load_default(12)
    heading = ImageFont.load_default(15)
    rows = sum(len(chart.bars) + 1 for chart in charts)
    picture = Image.new("L", (_WIDTH, rows * _ROW + (len(charts) + 1) * _MARGIN), _PAPER)
    colors = list(dict.fromkeys(bar.color for chart in charts for bar in chart.bars))
    draw = ImageDraw.Draw(picture)
    room = _WIDTH - 2 * _MARGIN
    top = _MARGIN
    for chart in charts:
        draw.text((_MARGIN, top + 2), chart.title, _INK, heading)
        for bar in chart.bars:
            top += _ROW
            draw.text((_MARGIN, top), _shortened(bar.label), _INK, font)
            draw.text((_MARGIN + room, top), bar.figure, _INK, font, anchor="ra")
            box = (_MARGIN, top + 16, _MARGIN + round(bar.length * room), top + 15 + _BAR)
            draw.rectangle(box, _PAPER + 1 + colors.index(bar.color))
        top += _ROW + _MARGIN
    picture.putpalette(_palette(colors))
    return picture


def _palette(colors: Sequence[str]) -> list[int]:
    palette = []
    for value in range(_PAPER + 1):
        palette += [_DARKEST + value * (255 - _DARKEST) // _PAPER] * 3
    for color in colors:
        palette += bytes.fromhex(color.removeprefix("#"))
    return palette


def _shortened(label: str) -> str:
    """A path's end says more than its start."""
    return label if len(label) <= _LONGEST_LABEL else "..." + label[3 - _LONGEST_LABEL :]
