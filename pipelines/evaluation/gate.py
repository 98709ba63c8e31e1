"""Whether a challenger may replace the champion. It sees validation figures only."""

from typing import NamedTuple

from pipelines.params import Promote


class Contender(NamedTuple):
    ap: float
    ap50: float
    generated: bool  # trained on generated boards


class Decision(NamedTuple):
    promoted: bool
    reason: str


def decide(challenger: Contender, champion: Contender | None, rules: Promote) -> Decision:
    if challenger.ap50 < rules.min_ap50:
        floor = f"promote.min_ap50 ({100 * rules.min_ap50:.1f})"
        return Decision(False, f"validation AP50 {100 * challenger.ap50:.1f} is below {floor}")
    if champion is None:
        return Decision(True, "the first champion")
    if challenger.generated and not champion.generated:
        return Decision(False, "a model of generated boards never replaces one of real boards")
    scores = (
        f"validation AP {100 * challenger.ap:.1f} against the champion's {100 * champion.ap:.1f}"
    )
    if challenger.ap - champion.ap < rules.min_gain:
        return Decision(False, f"{scores}, and promote.min_gain is {100 * rules.min_gain:+.1f}")
    return Decision(True, scores)
