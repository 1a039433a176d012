"""`Calibrate(per_field=True)`: probabilities by field, `fields_to_review`, and saving."""

import json
import re

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import make_reply
from thinktwice.metrics.field_calibration import FieldCounts


class Order(pydantic.BaseModel):
    city: str
    items: list[str]
    note: str | None = None


class Extract(dspy.Signature):
    text: str = dspy.InputField()
    order: Order = dspy.OutputField()


def reply_with_order(request):
    """Every third order has an invented item, with the same probability as the others."""
    index = int(re.findall(r"Order (\d+)", json.dumps(request.body["messages"]))[-1])
    items = ["tea", "jam" if index % 3 else "caviar"]
    text = json.dumps({"order": {"city": "Oslo", "items": items, "note": None}})
    return make_reply(text.removeprefix("{") if request.prefill.endswith("{") else text)


def make_text(index):
    return f"Order {index}: tea and jam to Oslo."


def make_examples(count=60):
    gold = {"city": "Oslo", "items": ["jam", "tea"]}
    return [dspy.Example(text=make_text(n), order=gold).with_inputs("text") for n in range(count)]


def calibrate_fields(program, examples=None, max_error=0.1, **options):
    optimizer = tt.Calibrate(max_error=max_error, per_field=True, **options)
    return optimizer.compile(program, trainset=examples or make_examples())


@pytest.fixture
def order_server(server):
    server.script = reply_with_order
    with dspy.context(lm=server.lm()):
        yield server


@pytest.mark.parametrize(
    "program",
    [
        tt.Direct(Extract),
        tt.Auto(Extract),
        tt.MultiChainVote(tt.Direct(Extract), samples=2),
        tt.Cascade(tt.Direct(Extract), tt.MultiChainVote(tt.Direct(Extract), samples=2)),
    ],
    ids=lambda program: type(program).__name__,
)
@pytest.mark.usefixtures("order_server")
def test_only_invented_item_is_to_review(program):
    fitted = calibrate_fields(program, max_error=0.08)
    correct, invented = (fitted(text=make_text(index)) for index in (100, 102))
    assert (correct.fields_to_review, correct.accepted) == ([], True)
    assert (invented.fields_to_review, invented.accepted) == (["order.items.1"], False)
    confidences = invented.field_confidence
    assert list(confidences) == ["order.city", "order.items.0", "order.items.1", "order.note"]
    assert confidences["order.items.1"] < 0.5 and confidences["order.items.0"] > 0.9
    assert invented.evidence.to_json()["fields_to_review"] == ["order.items.1"]
    assert fitted.calibration.by_field["order.city"] == FieldCounts(40, 40, 0)


@pytest.mark.usefixtures("order_server")
def test_calibration_by_field_is_saved_in_format_2(tmp_path):
    fitted, path = calibrate_fields(tt.Direct(Extract)), tmp_path / "orders.json"
    fitted.save(path)
    fitted.save(tmp_path / "pickled", save_program=True)
    for loaded in (tt.load(path), dspy.load(tmp_path / "pickled", allow_pickle=True)):
        assert loaded.calibration == fitted.calibration
        assert loaded(text=make_text(100)).fields_to_review == []
    content = json.loads(path.read_text())
    assert content["thinktwice"]["format"] == 2
    fitted.program.save(tmp_path / "plain.json")
    assert json.loads((tmp_path / "plain.json").read_text())["thinktwice"]["format"] == 1

    content["thinktwice"]["calibration"]["subject"]["revisions"] = dict.fromkeys(
        fitted.subject.revisions, 999
    )
    path.write_text(json.dumps(content))
    outdated = tt.load(path)(text=make_text(100))
    assert outdated.fields_to_review == list(outdated.field_confidence)
    del content["thinktwice"]["calibration"]["fit"]["filled_rule"]
    path.write_text(json.dumps(content))
    with pytest.raises(tt.ConfigError, match="damaged"):
        tt.load(path)


@pytest.mark.usefixtures("order_server")
def test_every_field_is_to_review_if_outer_budget_interrupts_vote():
    fitted = calibrate_fields(tt.MultiChainVote(tt.Direct(Extract), samples=2))
    for index in (100, 102):
        p = fitted(text=make_text(index), budget=tt.Budget(samples=1))
        assert (p.accepted, len(p.fields_to_review)) == (False, 4)


class Tagger(dspy.Module):
    """`color` is correct for even indexes, and `size` always is."""

    def forward(self, index):
        tags = {"size": "L", "color": "red" if index % 2 else "blue", f"key{index}": "x"}
        return dspy.Prediction(tags=tags, summary="Unlabelled.", confidence=0.8)


def make_tag_examples():
    return [
        dspy.Example(index=n, tags={"size": "L", "color": "blue"}).with_inputs("index")
        for n in range(120)
    ]


def test_fields_have_own_precision_and_unlabelled_output_is_never_accepted():
    fitted = calibrate_fields(Tagger(), make_tag_examples())
    p = fitted(index=1000)
    assert p.fields_to_review == ["tags.color", "tags.key1000", "summary"]
    expected = {"tags.size": 1, "tags.color": 0.5, "tags.key1000": 0, "summary": None}
    assert p.field_confidence == pytest.approx(expected, abs=0.15)
    assert list(fitted.calibration.by_field) == ["(other)", "tags.color", "tags.size"]
    assert "key1" not in json.dumps(fitted.dump_state())


def test_output_that_few_examples_label_is_always_to_review(caplog):
    examples, summary = make_tag_examples(), Tagger()(index=0).summary
    examples[:12] = [
        example.copy(summary=summary).with_inputs("index") for example in examples[:12]
    ]
    fields_to_review = calibrate_fields(Tagger(), examples)(index=1000).fields_to_review
    assert fields_to_review == ["tags.color", "tags.key1000", "summary"]
    assert "Only 12 of 120 examples label the output 'summary'" in caplog.text


def test_expectation_guarantee_accepts_fields_with_fewer_labels(tmp_path):
    examples = make_tag_examples()[:21]
    assert "tags.size" in calibrate_fields(Tagger(), examples)(index=0).fields_to_review
    calibrate_fields(Tagger(), examples, guarantee="expectation").save(tmp_path / "tags.json")
    loaded = tt.load(tmp_path / "tags.json", Tagger())
    assert "tags.size" not in loaded(index=0).fields_to_review
    assert "of the fields, with an expected error" in str(loaded.calibration)


def test_fields_to_review_is_none_without_max_error():
    p = calibrate_fields(Tagger(), make_tag_examples(), max_error=None)(index=0)
    assert (p.fields_to_review, p.accepted) == (None, None)


def test_field_scores_of_metric_replace_comparison_with_gold():
    def make_metric(path):
        return lambda example, prediction: dspy.Prediction(score=0, field_scores={path: True})

    fitted = calibrate_fields(Tagger(), make_tag_examples(), metric=make_metric("summary"))
    assert fitted(index=1000).fields_to_review == ["tags.color", "tags.key1000"]
    unlabelled = [example.inputs() for example in make_tag_examples()]
    fitted = calibrate_fields(Tagger(), unlabelled, metric=make_metric("tags.size"))
    assert fitted(index=1000).fields_to_review == ["tags.color", "tags.key1000", "summary"]
    with pytest.raises(tt.ConfigError, match="field_scores has 'size'"):
        calibrate_fields(Tagger(), make_tag_examples(), metric=make_metric("size"))


def test_examples_without_labelled_field_are_rejected():
    examples = [dspy.Example(index=0).with_inputs("index")]
    with pytest.raises(tt.ConfigError, match="no labelled field"):
        calibrate_fields(Tagger(), examples, metric=lambda example, prediction: True)


def test_output_named_fields_to_review_is_rejected():
    class Reviewer(dspy.Module):
        def forward(self, index):
            return dspy.Prediction(tags={}, fields_to_review=[], confidence=1)

    with pytest.raises(tt.ConfigError, match="another name"):
        calibrate_fields(Reviewer(), make_tag_examples()[:1])
