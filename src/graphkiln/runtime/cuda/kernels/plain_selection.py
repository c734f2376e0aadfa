"""What `selection` does, on PyTorch's tensors. A captured graph cannot stop early, so the work is always the same."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def best(x: Tensor, *, total: int, largest: int) -> Sequence[Tensor]:
    """PyTorch's own `topk` gives equals in any order."""
    return [each[..., :total] for each in x.sort(dim=-1, descending=bool(largest), stable=True)]


def survivors(scores: Tensor, boxes: Tensor, *, most: int, total: int, overlap: float, least: float) -> Tensor:
    """Each round takes the best that is left of a picture, and then works only on that class."""
    pictures, classes, count = scores.shape
    live = torch.where(scores > least, scores, -math.inf).contiguous().view(-1, count)
    low, high = torch.minimum(boxes[..., :2], boxes[..., 2:]), torch.maximum(boxes[..., :2], boxes[..., 2:])
    measures = torch.cat([low, high, (high - low).prod(-1, keepdim=True)], -1).flatten(0, 1)
    first_rows = torch.arange(pictures, device=scores.device) * classes
    taken = torch.zeros_like(live[:, 0])
    tops, rows, columns = [], [], []
    for _ in range(total):
        class_tops, class_places = live.max(1)
        top, kind = class_tops.view(pictures, classes).max(1)
        row = first_rows + kind
        column = class_places[row]
        others = measures if boxes.shape[1] == 1 else measures[row]
        own = others.gather(1, column[:, None, None].expand(-1, 1, 5))
        sides = torch.minimum(others[..., 2:4], own[..., 2:4]) - torch.maximum(others[..., :2], own[..., :2])
        shared = sides.clamp_(min=0).prod(-1)
        is_out = shared / (others[..., 4] + own[..., 4] - shared) > overlap
        if most < total:
            taken[row] = so_far = taken[row] + 1
            is_out |= so_far[:, None] >= most
        live[row] = live[row].masked_fill_(is_out, -math.inf).scatter_(1, column[:, None], -math.inf)
        tops.append(top)
        rows.append(kind)
        columns.append(column)
    return torch.where(torch.stack(tops, 1) > -math.inf, torch.stack(rows, 1) * count + torch.stack(columns, 1), -1)
