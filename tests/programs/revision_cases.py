"""What each method sends and answers, for each variant in `thinktwice.programs.revisions`.

A reply depends only on its request, whose seed identifies the sample, so results do not depend on
the order of concurrent requests.
"""

import hashlib
import json
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random
from typing import Any, Literal

import dspy
import pydantic

import thinktwice as tt
from tests.helpers import QUESTION, reply_with_correct_answer
from tests.scripted_server import Failure, Reply, ScriptedServer
from thinktwice.programs import Auto, Cascade, compute_confidence_features
from thinktwice.signatures import Math

# Settings by server dialect. The programs have demos on all but the first.
DIALECTS = {
    "chat": ("hosted_vllm/chat", {}),
    "base": ("hosted_vllm/base", {"model_type": "text"}),
    "no prefill": ("hosted_vllm/refusing", {}),
    "thinking": ("hosted_vllm/thinking", {}),
}
PROGRAM_PROMPTS = ("algebraic expression", "question's variables", "Reason in comments")
TRANSPORT_KEYS = ("model", "n", "seed", "stream", "stream_options")
_model_ids = count()  # What is learned about a model must not carry over to another scenario.


class Order(pydantic.BaseModel):
    item: str
    price: float | None = None
    tags: list[str] = []


@dataclass(frozen=True)
class Variant:
    """`replies` are answers as a model writes them. A vote mixes each one with the next."""

    answer_type: Any
    value: Any
    replies: list[str]
    output_name: str = "answer"
    has_history: bool = False
    has_explanation: bool = False
    vote_options: dict[str, Any] = field(default_factory=dict)

    @property
    def signature(self):
        fields = {"history": (dspy.History, dspy.InputField())} if self.has_history else {}
        fields["question"] = (str, dspy.InputField(desc="from a customer"))
        fields[self.output_name] = (self.answer_type, dspy.OutputField(desc="the result"))
        if self.has_explanation:
            fields["explanation"] = (str, dspy.OutputField())
        return dspy.Signature(fields, "Help the customer.")


CHOICE = (Literal["billing", "tech", "tech support"], "tech")
CHOICE_REPLIES = ["tech", "billing", "**Tech support**", "not billing but tech", "sales"]
VARIANTS = {
    "boolean": Variant(bool, True, ["yes", "No", "**True**", "not true", "maybe"]),
    "choice": Variant(*CHOICE, CHOICE_REPLIES),
    "math": Variant(
        Math, "\\frac{1}{2}", ["$\\frac{1}{2}$", "0.5", "\\boxed{2\\pi}", "$\\pi + \\pi$", "x = 3"]
    ),
    "number": Variant(
        float, 18, ["18", "$18.00", "1,800", "2.400 Euro", "1.5 million", "5/5", "17 or 18", "-3%"]
    ),
    "text": Variant(
        str,
        "Paris",
        ["Paris", '"paris"', "not Paris", "3.1", "3.10", "€5", "$5", "```sql\nselect a\n```"],
    ),
    "structured": Variant(
        Order,
        {"item": "pear"},
        [
            '{"answer": {"item": "pear", "price": 1.10, "tags": ["ripe", "big"]}}',
            '{"answer": {"item": "Pear", "price": "3 Millionen", "tags": ["big"]}}',
            "{'answer': {'item': 'pear', 'tags': ['ripe',]}}",
            '{"answer": {"item": 1.10}}',
            '{"answer": {"name": "plum"}}',
        ],
    ),
    "structured, with commentary": Variant(float, 18, ["18", "17"], has_explanation=True),
    "history": Variant(float, 18, ["18"], has_history=True),
    "judge": Variant(*CHOICE, CHOICE_REPLIES[:2], vote_options={"same": tt.Judge()}),
    "rating": Variant(
        Literal[1, 2, 3, 4, 5], 4, ["4", "5", "1"], vote_options={"aggregate": "median"}
    ),
    "verifier": Variant(
        *CHOICE, CHOICE_REPLIES[:2], vote_options={"verifier": lambda inputs, p: p.answer == "tech"}
    ),
    "key": Variant(
        *CHOICE, CHOICE_REPLIES[:3], vote_options={"key": lambda inputs, p: p.answer[:4]}
    ),
    "weighted": Variant(
        *CHOICE,
        CHOICE_REPLIES[:2],
        vote_options={"weight": lambda chain: float(chain.answer == "billing")},
    ),
}
HISTORY = dspy.History(messages=[{"question": "1 + 1?", "answer": 2}, {"question": "And now?"}])
METHODS = {
    "Auto": Auto,
    "CoTDecoding": partial(tt.CoTDecoding, k=4),
    "Direct": tt.Direct,
    "Discriminator": tt.Discriminator,
    "ExecutionVote": tt.ExecutionVote,
    "MathPrompter": tt.MathPrompter,
    "MultiChainVote": tt.SelfConsistency,
    "ProgramOfThought": tt.ProgramOfThought,
    "RStar": partial(tt.RStar, rollouts=4, votes=3),
    "ZeroShotCoT": tt.ZeroShotCoT,
}


def make_cases():
    """Return (program, variant) by name, for each combination that a method supports."""
    signature = VARIANTS["choice"].signature
    cascade = Cascade(tt.Direct(signature), tt.SelfConsistency(signature), threshold=0.8)
    cases = {"Cascade/routing": (cascade, VARIANTS["choice"])}
    classification = Variant(*CHOICE, CHOICE_REPLIES, output_name="team")
    cases["Auto/classification"] = (Auto(classification.signature), classification)
    for method_name, method in METHODS.items():
        for variant_name, variant in VARIANTS.items():
            if variant.vote_options and method_name not in ("Auto", "MultiChainVote"):
                continue
            with suppress(tt.ConfigError):
                program = method(variant.signature, **variant.vote_options)
                cases[f"{method_name}/{variant_name}"] = (program, variant)
    return cases


def record_case(program, variant):
    """Return a digest of the request bodies, and each scenario's answer and confidence."""
    scenarios = [("chat", index) for index in range(len(variant.replies))]
    scenarios += [(dialect, 0) for dialect in list(DIALECTS)[1:]]
    with closing(ScriptedServer(ignores_n=True)) as server:
        results = [_run_scenario(server, program, variant, *scenario) for scenario in scenarios]
    bodies = {
        json.dumps({k: v for k, v in r.body.items() if k not in TRANSPORT_KEYS}, sort_keys=True)
        for r in server.requests
        if not _is_refused(r)  # How many are sent before the first refusal depends on timing.
    }
    digest = hashlib.sha256("\n".join(sorted(bodies)).encode()).hexdigest()
    return {"requests": digest[:16], "results": results}


def _run_scenario(server, program, variant, dialect, index):
    model, settings = DIALECTS[dialect]
    lm = server.lm(f"{model}-{next(_model_ids)}", seed=0, cache=False, **settings)
    lm.capabilities = {"thinks": True} if dialect == "thinking" else {}
    server.script = partial(_make_reply, variant, dialect, index)
    inputs = {"question": QUESTION, **({"history": HISTORY} if variant.has_history else {})}
    if isinstance(program, tt.Discriminator):
        answers = (variant.replies * 3)[index : index + 3]
        inputs["candidates"] = [f"First step.\nSecond step.\nThe answer is {a}." for a in answers]
    if dialect != "chat":
        program = program.deepcopy()
        for predictor in program.predictors():
            generated_field = next(iter(predictor.signature.output_fields))
            predictor.demos = [
                {"question": "Why?", generated_field: "So.", variant.output_name: variant.value}
            ]
    try:
        with dspy.context(lm=lm):
            # Under a budget, a vote waits for each batch, so no decision depends on arrival order.
            prediction = program(**inputs, budget=tt.Budget(samples=10_000))
    except (tt.NoAnswerError, tt.UnsupportedBackendError) as error:
        return type(error).__name__
    features = sorted(compute_confidence_features(prediction.evidence).items())
    answer = prediction[variant.output_name]
    return " ".join([repr(answer), *(f"{name}={x:.4f}" for name, x in features)])


def _is_refused(request):
    return "refusing" in request.body["model"] and request.prefill


def _make_reply(variant, dialect, index, request):
    if _is_refused(request):
        return Failure(400, "The conversation must end with a user message.")
    # A vote on a thinking model cancels samples in a race unless they all agree.
    is_sampled = request.body["seed"] or request.prefill.startswith(("So", "Well", "Now", "Then"))
    random = Random(f"{request.body['seed']} {request.prefill} {index}")
    is_varied = is_sampled and dialect != "thinking"
    is_dissenting = is_varied and random.random() < 0.35
    answer = variant.replies[(index + is_dissenting) % len(variant.replies)]
    prompt_suffix = request.text[-200:]
    if "Earlier answers" in request.text:
        text = " 0." if request.prefill else "0"
    elif "JSON" in request.text:
        document = {variant.output_name: variant.value, "explanation": "So."}
        text = answer if variant.answer_type is Order else json.dumps(document)
        text = text.removeprefix("{") if prompt_suffix.endswith("{") else text
    elif request.body.get("max_tokens") == 1:
        return reply_with_correct_answer(request)
    elif "top-level Python function" in request.text or "assert statements" in request.text:
        text = reply_with_correct_answer(request).replace("18", "17" if is_dissenting else "18")
    elif any(prompt in request.text for prompt in PROGRAM_PROMPTS):
        text = reply_with_correct_answer(request).replace("*", "+" if is_dissenting else "*")
    elif prompt_suffix.endswith(' is "'):
        text = f'{answer}".'
    elif prompt_suffix.endswith((" is", "nswer:")):
        text = f" {answer}."
    else:
        conclusion = "That settles it." if index == 1 else f"The answer is {answer}."
        text = (
            f" Consider case {random.randrange(99) if is_varied else 0}.\nCheck it.\n{conclusion}"
        )
    return Reply(text, thinking="Let me see." if dialect == "thinking" else "")
