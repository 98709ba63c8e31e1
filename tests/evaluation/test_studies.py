import pytest
from scipy import stats

from pcb_models.errors import InputError
from pipelines.studies.definition import load_study
from pipelines.studies.report import write_report
from pipelines.studies.statistics import summarise


def test_pairing_finds_a_gain_below_the_seed_noise():
    baseline, variant = [70, 75, 80], [71, 76.2, 80.8]
    summary = summarise(variant, baseline)
    interval = stats.ttest_rel(variant, baseline).confidence_interval()
    assert (1 - summary.margin, 1 + summary.margin) == pytest.approx(interval)
    assert summary.is_real
    assert summary.spread > 4
    assert not summarise(variant[::-1], baseline).is_real
    assert not summarise([90], [70]).is_real


def test_variants_build_on_the_workspace_and_the_study(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "{baseline: a, seeds: [4, 5], params: {train: {steps: 7}, model: {attention: se}},"
        " variants: {a: {}, b: {model: {name: yolov5s}}}}"
    )
    _, trials = load_study(
        tmp_path / "s.yaml", {"model": {"fusion": "concat"}, "train": {"batch": 3, "epochs": 9}}
    )
    assert [(t.variant, t.params.train.seed) for t in trials] == [
        ("a", 4),
        ("b", 4),
        ("a", 5),
        ("b", 5),
    ]
    assert {(t.params.train.steps, t.params.train.batch) for t in trials} == {(7, 3)}
    assert [t.params.model.fusion for t in trials[:2]] == ["concat", None]
    assert {(t.params.model.attention, t.params.train.epochs) for t in trials} == {("se", None)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{baseline: x, variants: {a: {}}}", "baseline 'x'"),
        (
            "{baseline: a, variants: {a: {model: {nme: yolo11n}}}}",
            "variant a: model: unknown key 'nme'",
        ),
        ("{baseline: a, variants: {a: {split: {seed: 1}}}}", "share the workspace's split"),
        ("{baseline: a, seeds: [1, 1], variants: {a: {}}}", "twice"),
    ],
)
def test_a_bad_study_file(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_study(tmp_path / "s.yaml", {})


def test_the_table(tmp_path):
    def runs(*aps):
        fixed = {
            "model": {"fused_parameters": 2e6, "gflops": 6},
            "train": {"seconds": 9},
            "generated_data": True,
        }
        return [
            fixed | {side: {"ap": ap, "ap50": 1} for side in ("validation", "test")} for ap in aps
        ]

    table = write_report(
        tmp_path, {"base": runs(0.5, 0.6), "a|$b^$": runs(0.6, 0.7)}, "base", [0, 1]
    )
    row = [cell.strip() for cell in table.splitlines()[3].split(" | ")]
    assert row[0] == r"| a\|$b^$"
    assert row[4:6] == ["65.0 ± 7.1", "+10.0 (+10.0, +10.0) *"]
    assert "generated defects" in table
    assert (tmp_path / "differences.png").stat().st_size > 1000
