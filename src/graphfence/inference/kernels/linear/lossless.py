"""bfloat16 in 12 bits: the sign, the mantissa, and the exponent's place in its row's window.

A code is laid out as bfloat16 is, with 4 bits of exponent, and so leaves bits 11 to 14 free. Eight
columns take three 32-bit words: six codes in their halves, and two more in their free bits. A row
has all its first words, then its second, then its third.

Exponent 0 is outside the window. With mantissa 0 it is a zero, and with mantissa `m` it stands for
the row's outlier `m - 1`. An outlier is an int32: its bfloat16 above its column.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_OUTLIERS = 127
MOST_COLUMNS = 1 << 16
_WINDOW = 15


def room_for(columns: int) -> int:
    """For a row's outliers. Few sizes occur, since kernels are compiled for each."""
    return min(1 << max(2, (columns // 512).bit_length()), MOST_OUTLIERS)


def pack(weights: Tensor, padded: int, room: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """Values, scales and outliers of bfloat16 rows, with `room` for outliers or else more.

    None if a row has too many outliers to count, or to be any smaller.
    """
    bits = F.pad(weights, (0, padded - weights.shape[1])).view(torch.int16).int() & 0xFFFF
    exponents, nonzero = bits >> 7 & 0xFF, bits & 0x7FFF != 0
    counts = bits.new_zeros(len(bits), 256).scatter_add_(1, exponents.long(), nonzero.int())
    # Exponents 0 and 255 are in no window. Of equal windows the lowest wins.
    below = counts[:, :255].cumsum(1)
    base = (below[:, _WINDOW:] - below[:, :-_WINDOW]).argmax(1, keepdim=True).int()
    outside = nonzero & ((exponents <= base) | (exponents > base + _WINDOW))
    places = outside.cumsum(1, dtype=torch.int32)
    if (most := int(places[:, -1].max())) > room:
        room = min(1 << (most - 1).bit_length(), MOST_OUTLIERS)
        if most > room or 4 * room >= padded // 2:
            return None
    rows, columns = outside.nonzero(as_tuple=True)
    outliers = bits.new_zeros(len(bits), room)
    outliers[rows, places[rows, columns] - 1] = bits[rows, columns] << 16 | columns.int()
    codes = torch.where(outside, places, bits - (base << 7) * nonzero)
    *words, rest = (codes[:, 0::2] | codes[:, 1::2] << 16).unflatten(1, (-1, 4)).unbind(2)
    words[0] = words[0] | (rest & 0x000F000F) << 11
    words[1] = words[1] | (rest & 0x00F000F0) << 7
    words[2] = words[2] | (rest & 0x07000700) << 3 | rest >> 1 & 0x40004000
    # The scale is 2 ** (base - 126), for codes whose exponent has a bias of 1.
    scales = (base + 1 << 23).view(torch.float32)
    return torch.cat(words, dim=1).view(torch.uint8), scales, outliers


def unpack(values: Tensor, scales: Tensor, outliers: Tensor) -> Tensor:
    """bfloat16, with the padding."""
    first, second, third = values.view(torch.int16).chunk(3, dim=1)
    rest = first >> 11 & 0xF | second >> 7 & 0xF0 | third >> 3 & 0x700 | third >> 14 << 15
    pairs = [half.unflatten(1, (-1, 2)) for half in (first, second, third, rest)]
    codes = torch.cat(pairs, dim=2).flatten(1) & ~0x7800
    base = ((scales.view(torch.int32) >> 23) - 1 << 7).to(torch.int16)
    bits = F.pad(codes + base * (codes & 0x780).clamp(max=1), (0, 1))
    # Unused room is 0, and goes to a spare column.
    columns = torch.where(outliers == 0, codes.shape[1], outliers & 0xFFFF)
    bits = bits.scatter(1, columns.long(), (outliers >> 16).to(torch.int16))
    return bits[:, :-1].view(torch.bfloat16)
