"""YOLOv5's head: per cell and anchor, a box, an objectness and class logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcb_models.config import ModelConfig
from pcb_models.heads.anchors import MATCH_RATIO, YOLOV5_ANCHORS
from pcb_models.heads.boxes import ClassOutputs, Head, Targets, complete_iou
from pcb_models.layers.conv import cell_grid
from pcb_models.network import STRIDES, Outputs

ANCHORS_PER_LEVEL = 3
BOX_GAIN = 0.05
OBJECTNESS_GAINS = (4.0, 1.0, 0.4)  # by level


class AnchorBasedHead(Head):
    """Each level is (N, anchors·(5 + classes), H, W): box, objectness, then the classes."""

    anchors: Tensor  # (levels, anchors, 2)

    def __init__(self, config: ModelConfig, in_channels: list[int]) -> None:
        super().__init__()
        self.classes = config.classes
        sizes = torch.tensor(config.anchors or YOLOV5_ANCHORS, dtype=torch.float32)
        self.register_buffer("anchors", sizes.view(len(STRIDES), ANCHORS_PER_LEVEL, 2))
        self.convs = nn.ModuleList()
        for channels, stride in zip(in_channels, STRIDES, strict=True):
            conv = nn.Conv2d(channels, ANCHORS_PER_LEVEL * (5 + self.classes), 1)
            bias = conv.get_parameter("bias").detach().view(ANCHORS_PER_LEVEL, -1)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)  # eight objects in 640×640 pixels
            bias[:, 5:] += math.log(0.6 / (self.classes - 0.99999))
            self.convs.append(conv)

    def output_layers(self) -> list[nn.Module]:
        return list(self.convs)

    def class_outputs(self) -> ClassOutputs:
        return ClassOutputs(self.output_layers(), groups=ANCHORS_PER_LEVEL, offset=5)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [conv(x) for conv, x in zip(self.convs, maps, strict=True)]

    def decode(self, levels: list[Tensor]) -> Outputs[Tensor]:
        boxes, scores = [], []
        for index, level in enumerate(levels):
            raw = self._by_cell(level)
            cells = cell_grid(level.shape[2], level.shape[3], level.device)[:, None]
            boxes.append(_boxes(raw, cells, self.anchors[index], STRIDES[index]).flatten(1, 2))
            scores.append((raw[..., 4:5].sigmoid() * raw[..., 5:].sigmoid()).flatten(1, 2))
        return Outputs(torch.cat(boxes, 1), torch.cat(scores, 1))

    def loss(self, levels: list[Tensor], targets: Targets, class_weight: float = 1) -> Tensor:
        losses = [self._level_losses(index, level, targets) for index, level in enumerate(levels)]
        box, objectness, label = torch.stack(losses).sum(0)
        return BOX_GAIN * box + objectness + class_weight * 0.5 * self.classes / 80 * label

    def _level_losses(self, index: int, level: Tensor, targets: Targets) -> Tensor:
        """Return one level's box, objectness and class loss."""
        anchors, stride = self.anchors[index], STRIDES[index]
        rows, columns = level.shape[2:]
        raw = self._by_cell(level)
        cells, positive = match(targets, anchors, stride, rows, columns)
        cell_index = cells[..., 1] * columns + cells[..., 0]
        matched = raw[torch.arange(len(raw), device=raw.device)[:, None, None], cell_index]
        count = positive.sum().clamp(min=1)

        boxes = _boxes(matched, cells[..., None, :], anchors, stride)
        iou = complete_iou(boxes, targets.boxes[:, :, None, None])
        box_loss = ((1 - iou) * positive).sum() / count

        logits = matched[..., 5:]
        one_hot = targets.labels[..., None] == torch.arange(self.classes, device=raw.device)
        one_hot = one_hot[:, :, None, None].float().expand_as(logits)
        entropy = F.binary_cross_entropy_with_logits(logits, one_hot, reduction="none")
        class_loss = (entropy.mean(4) * positive).sum() / count

        quality = (iou.detach().clamp(min=0) * positive).flatten(1, 2)
        places = cell_index.flatten(1)[..., None].expand_as(quality)
        objectness = torch.zeros_like(raw[..., 4]).scatter_reduce_(1, places, quality, "amax")
        points = (cell_grid(rows, columns, level.device) + 0.5) * stride
        is_ignored = targets.ignores(points, stride, self.classes).any(2, keepdim=True)
        counted = ((objectness > 0) | ~is_ignored).float()
        # YOLOv5 scales this by image area over 640², but a crop grid's area depends on the ranks.
        object_loss = F.binary_cross_entropy_with_logits(raw[..., 4], objectness, counted)
        return torch.stack([box_loss, OBJECTNESS_GAINS[index] * object_loss, class_loss])

    def _by_cell(self, level: Tensor) -> Tensor:
        """Reshape a level to (N, H·W, anchors, 5 + classes)."""
        raw = level.permute(0, 2, 3, 1).float()
        return raw.reshape(level.shape[0], -1, ANCHORS_PER_LEVEL, 5 + self.classes)


def match(
    targets: Targets, anchors: Tensor, stride: int, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    """Match boxes to the cells of one level, and to its anchors of (3, 2) pixels.

    Returns (N, M, 3, 2), the x and y of the cell of each box's centre and of its two nearer
    neighbours; and (N, M, 3, anchors), which says which of them are positive.
    """
    top_left, bottom_right = targets.boxes.split(2, 2)
    ratios = (bottom_right - top_left)[:, :, None] / anchors
    fits = (ratios.maximum(1 / ratios) < MATCH_RATIO).all(3) & (targets.labels >= 0)[..., None]

    centre = (top_left + bottom_right) / 2 / stride
    cell = centre.floor()
    direction = torch.where(centre - cell < 0.5, -1, 1)
    moves = F.pad(torch.eye(2, device=cell.device), (0, 0, 1, 0))  # (0, 0), (1, 0) and (0, 1)
    x, y = (cell[:, :, None] + direction[:, :, None] * moves).long().unbind(3)
    exists = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
    cells = torch.stack([x.clamp(0, columns - 1), y.clamp(0, rows - 1)], 3)
    return cells, exists[..., None] & fits[:, :, None]


def _boxes(raw: Tensor, cells: Tensor, anchors: Tensor, stride: int) -> Tensor:
    doubled = 2 * raw[..., :4].sigmoid()
    centre = (doubled[..., :2] - 0.5 + cells) * stride
    half_size = doubled[..., 2:].square() * anchors / 2
    return torch.cat([centre - half_size, centre + half_size], -1)
