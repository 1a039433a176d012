"""Zero-shot-CoT: Kojima et al., "Large Language Models are Zero-Shot Reasoners" (2205.11916).

1. Generate the reasoning:

        Q: <question>
        A: Let's think step by step. <reasoning>

2. Append a trigger for the answer type, and extract the answer from the continuation:

        Therefore, the answer (arabic numerals) is <answer>

| Paper                       | Here                                                       |
|-----------------------------|------------------------------------------------------------|
| Always two requests         | Step 2 is skipped if the reasoning states its answer       |
| 128 reasoning tokens        | 1,024 unless `max_tokens` is set                           |
| Answers compared as strings | Converted to the signature's type, and compared by value   |
| Temperature 0               | 0 unless the module, an enclosing vote or the LM sets one  |
| No thinking models          | A thinking model gets one request, with no step 1 trigger  |

Other methods reuse both steps, so they are in `reasoning.generate_chain`. Each answer type defines
its step 2 trigger, in `AnswerType.make_trigger`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

from thinktwice.backends import CompletionOptions, is_thinking_model
from thinktwice.core.budget import Budget
from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult
from thinktwice.core.threads import run_in_thread
from thinktwice.parsing import get_task_answer_type, is_scalar_task
from thinktwice.reasoning import (
    BoundPredictor,
    ModelSettings,
    TaskMethod,
    generate_chain,
    get_stream,
    measure_confidence,
    record_grounding,
    register_method,
    request_answer,
    trace_chain,
    validate_demos,
)
from thinktwice.signatures.prompts import STEP_BY_STEP
from thinktwice.signatures.task import SignatureLike, Task


@register_method("zero-shot-cot")
class ZeroShotCoT(TaskMethod):
    """Reason in plain text, then extract a typed answer.

    A call returns a prediction with the signature's outputs and `reasoning`. Its `confidence` is
    None.

    If the server has no prefill, or the model ends its turn directly after `trigger`, the trigger
    goes in the user's turn. If the request for the answer fails or exceeds `budget`, the
    reasoning's conclusion is used, unless the reasoning is truncated, the answer is a text, or the
    closing clause has several numbers or is not English.

    Args:
        signature: The task, as a DSPy signature or a string such as "question -> answer: int".
        trigger: The text that the reasoning starts with.
        demos: Examples with the signature's fields and, preferably, `reasoning`. They make the
            method few-shot CoT.
        budget: The limits for each call.
        config: Model settings, such as the paper's `max_tokens=128`.

    Example:
        ```python
        ZeroShotCoT("question -> answer: int")(question="What is 6 times 3?").answer
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        trigger: str = STEP_BY_STEP,
        demos: Iterable[Any] = (),
        budget: Budget | None = None,
        **config: Unpack[ModelSettings],
    ) -> None:
        super().__init__(signature, budget)
        self.trigger = trigger
        self.predict = self.task.make_predictor("reasoning", **config)
        self.predict.demos = list(demos)
        validate_demos(self.predict)

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        predictor, stream = BoundPredictor(self.predict, inputs), get_stream()
        options = CompletionOptions(prefill_text=self.trigger, request=self.trigger)
        if await is_thinking_model(predictor.model):
            answer_type = get_task_answer_type(self.task)
            if answer_type.is_free_text or not is_scalar_task(self.task):
                return MethodResult.from_chain(await _generate_direct_answer(self.task, predictor))
            options = CompletionOptions(request=answer_type.make_closing_request())
            # `reasoning` begins with the thinking, so it is not streamed.
            on_text = stream.on_reply if stream else None
        else:
            on_text = stream.send_reasoning if stream else None
        options = replace(options, on_text=on_text)
        return MethodResult.from_chain(await generate_chain(self.task, predictor, options))


@register_method("direct")
class Direct(TaskMethod):
    """The paper's baseline: request the answer with no reasoning before it.

    A call returns a prediction with the signature's outputs. If the server returns logprobs,
    `confidence` is the model's probability of the answer, a choice or a boolean has
    `probabilities`, and a record has `field_confidence`. Otherwise `confidence` is None.

    A value's `field_confidence` is the joint probability of the value and its key, or None if the
    reply omits it. For `probabilities`, the top 20 alternatives at each token are credited to the
    options that they could begin, ignoring case, quotes and spacing, and the totals are normalized:

    - The answer is the generated label. At temperature 0, another option replaces it if that
        option's single-token spellings are together more probable.
    - Options with a common prefix share its probability equally, unless the reply's tokens separate
        them. So do `card` and `card lost` if the server omits the logprobs of the reply's end.
    - An option that is not among the alternatives gets an equal share of the unlisted probability,
        and at most that of the last alternative.
    - If the tokens do not spell the label, `confidence` is their joint probability, and there are
        no `probabilities`.

    Args:
        signature: The task, as a DSPy signature or a string such as "question -> answer: int".
        budget: The limits for each call.
        config: Model settings, such as `max_tokens`.

    Example:
        ```python
        Direct("question -> answer: int")(question="What is 6 times 3?").answer
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        budget: Budget | None = None,
        **config: Unpack[ModelSettings],
    ) -> None:
        super().__init__(signature, budget)
        self.predict = self.task.make_predictor("reasoning", **config)

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        chain = await _generate_direct_answer(self.task, BoundPredictor(self.predict, inputs))
        result = MethodResult.from_chain(chain)
        if chain.tokens and chain.answered:
            result.confidence = await run_in_thread(self._measure_answer, inputs, chain)
        return result

    def _measure_answer(self, inputs: dict[str, Any], chain: Chain) -> float | None:
        record_grounding(self.task, inputs, chain)
        return measure_confidence(self.task, chain)


async def _generate_direct_answer(task: Task, predictor: BoundPredictor) -> Chain:
    """Run step 2 alone."""
    chain, stream = Chain(), get_stream()
    on_text = stream.on_reply if stream else None
    await request_answer(task, predictor, chain, with_logprobs=True, on_text=on_text)
    trace_chain(predictor, chain)
    chain.reasoning = chain.thinking
    return chain
