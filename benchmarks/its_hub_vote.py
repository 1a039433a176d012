"""its-hub's self-consistency as a DSPy module, with a step-by-step prompt.

It uses thinktwice's answer extraction, since it has none, and thinktwice's client, so that provider
support, caching and usage tracking are the same as for the other methods.
"""

from itertools import count

import dspy
from its_hub import AbstractLanguageModel, SelfConsistency

from thinktwice.backends import CompletionOptions, Conversation, request_completion
from thinktwice.core.context import open_sample_context
from thinktwice.core.event_loop import await_on_background_loop
from thinktwice.core.values import format_answer
from thinktwice.metrics import extract_answer
from thinktwice.parsing import get_answer_type
from thinktwice.reasoning import format_question
from thinktwice.signatures.task import Task

SAMPLE_COUNT = 8
TEMPERATURE = 0.7


class ConfiguredModel(AbstractLanguageModel):
    """DSPy's configured model. Each request is a separate sample."""

    def __init__(self):
        self._sample_indexes = count()

    async def agenerate_single(self, messages, **options):
        (message,) = messages
        with open_sample_context(next(self._sample_indexes), TEMPERATURE):
            question = Conversation(message.content)
            reply = await await_on_background_loop(
                request_completion(dspy.settings.lm, question, CompletionOptions(), {})
            )
        return {"role": "assistant", "content": reply.text}

    agenerate = agenerate_single


class ItsHubVote(dspy.Module):
    def __init__(self, signature):
        super().__init__()
        self._task = Task(signature)

    async def aforward(self, **inputs):
        task = self._task
        type_description = get_answer_type(task.answer_annotation).describe_format()
        request = f'Think step by step. End with "The answer is" and then {type_description}.'
        parts = [task.own_instructions, format_question(task.signature, inputs), request]
        prompt = "\n\n".join(filter(None, parts))
        winner = await SelfConsistency(self._get_vote_key).ainfer(
            ConfiguredModel(), prompt, SAMPLE_COUNT
        )
        return dspy.Prediction(**{task.answer_field: self._extract_answer(winner["content"])})

    def _extract_answer(self, text):
        return extract_answer(text or "", self._task.answer_annotation)

    def _get_vote_key(self, text):
        answer = self._extract_answer(text)
        # Replies with no answer must not share a key.
        return text if answer is None else format_answer(answer).casefold()
