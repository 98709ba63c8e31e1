"""YOLO-UMS's neck."""

from torch import Tensor, nn

from pcb_models.config import Fusion, NeckBlock
from pcb_models.layers.blocks import C3, c2f, c3k2
from pcb_models.layers.conv import Conv
from pcb_models.layers.fusion import build_fusion
from pcb_models.layers.multiscale import EUCB, cspms

WIDTH = 64
KERNELS = {3: (1, 3, 5), 4: (3, 5, 7), 5: (5, 7, 9)}  # by pyramid level


def _block(kind: NeckBlock, inputs: int, level: int) -> nn.Module:
    match kind:
        case "cspms":
            return cspms(inputs, WIDTH, KERNELS[level])
        case "c2f":
            return c2f(inputs, WIDTH)
        case "c3":
            return C3(inputs, WIDTH, depth=2)
        case "c3k2":
            return c3k2(inputs, WIDTH, c3k=True, depth=2)


class UMSFPN(nn.Module):
    def __init__(self, inputs: list[int], fusion: Fusion, block: NeckBlock) -> None:
        super().__init__()

        def node(count: int, level: int) -> nn.Sequential:
            join, joined = build_fusion(fusion, count, WIDTH)
            return nn.Sequential(join, _block(block, joined, level))

        self.widths = [WIDTH] * 3
        self.lateral = nn.ModuleList(Conv(width, WIDTH) for width in inputs[1:])
        sources = {"b2": inputs[0]} | dict.fromkeys(("l3", "l4", "t3", "t4", "o3", "o4"), WIDTH)
        self.down = nn.ModuleDict({name: Conv(w, WIDTH, 3, 2) for name, w in sources.items()})
        self.up5, self.up4 = EUCB(WIDTH), EUCB(WIDTH)
        self.t5, self.t4, self.t3 = node(2, 5), node(3, 4), node(3, 3)
        self.o3, self.o4, self.o5 = node(2, 3), node(4, 4), node(3, 5)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        down = self.down
        l3, l4, l5 = (conv(x) for conv, x in zip(self.lateral, maps[1:], strict=True))
        t5 = self.t5([down["l4"](l4), l5])
        u4 = self.up5(t5)
        t4 = self.t4([down["l3"](l3), u4, l4])
        u3 = self.up4(t4)
        t3 = self.t3([down["b2"](maps[0]), u3, l3])
        o3 = self.o3([u3, t3])
        o4 = self.o4([down["t3"](t3), down["o3"](o3), t4, u4])
        o5 = self.o5([down["t4"](t4), down["o4"](o4), t5])
        return [o3, o4, o5]
