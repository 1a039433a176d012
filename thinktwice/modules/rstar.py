"""rStar: Qi et al., "Mutual Reasoning Makes Smaller LLMs Stronger Problem-Solvers" (2408.06195).

1. Five actions extend a partial solution (`ActionGenerator`): A1 one step, A2 the remaining steps,
   A3 a sub-question and its answer, A4 that sub-question's answer again, A5 the question rephrased.
2. Each rollout descends by UCT, Q/N + c·sqrt(ln N_parent / N), and expands nodes until it reaches a
   solution. Its reward, the answer's share of a vote, is added to Q along the path (`UctSearch`).
3. Mask each solution from a random point between 20% and 80% of its steps, have a second model
   complete it, and keep it if the answers agree (`Discriminator`).
4. Return the kept solution with the largest path reward × terminal confidence (`select_by_score`).

By default steps 2 and 3 alternate until a solution is verified (`InterleavedSearch` and
`InterleavedChecks`). With a vote's stopping rule as `stop`, the search is fixed, as in the paper:
it ends before the first check. The table describes the fixed search.

The prompts come first, then `RStar`, steps 1 and 2, and the demos.

| Paper, or its code                        | Here                                                 |
|-------------------------------------------|------------------------------------------------------|
| 4 to 8 demos per action                   | One or two, for the answer type                      |
| Top-p, top-k and a repetition penalty     | None unless set; a line is at most 128 tokens        |
| The code's A2 restarts from hints         | It writes the remaining steps, as in the paper       |
| 10 samples select a sub-answer            | One, as its value is never used                      |
| A4 does not see earlier sub-answers       | It sees them                                         |
| A node is expanded in full                | A child is generated when selected; duplicates merge |
| An A1 step with an answer is expanded     | It is a leaf, evaluated by the same vote as A2       |
| Nodes at the depth limit stay incomplete  | Only A2 is allowed at the last level                 |
| 32 samples evaluate a solution            | Two if they agree, and at most `votes`               |
| All 32 rollouts, sequentially             | `wave` at a time, until `stop` is satisfied          |
| The code checks four fixed masks          | One random mask, as in the paper                     |
| The unmasked text may contain the answer  | The mask starts before the answer's first mention    |
| Every candidate is checked, by sampling   | Greedily, by descending score, until one is kept     |
| Terminal confidence is votes / samples    | (votes + 1) / (samples + 2)                          |
| The code scores answers by survival rate  | The paper's score; path reward is the mean Q/N       |
| Candidates come from the tree search      | Or from the caller; without scores, kept ones vote   |
| If none is kept, the candidates' majority | The second model's completions vote too              |
| The code reads the gold answer in step 4  | The gold answer is not an input                      |
"""

import math
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Unpack, get_args

import dspy

from thinktwice.backends import CompletionOptions, track_usage
from thinktwice.core.budget import Budget, BudgetTracker, get_budget_tracker
from thinktwice.core.chain import Chain
from thinktwice.core.context import open_sample_context
from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.core.result import MethodResult, StopReason
from thinktwice.modules.candidates import (
    ScoreDetails,
    TruncationDetails,
)
from thinktwice.modules.discriminator import Discriminator
from thinktwice.modules.interleaved_checks import InterleavedChecks
from thinktwice.modules.tree_search import ActionKey, Node, TreeSearch
from thinktwice.parsing import (
    find_answer,
    get_task_answer_type,
    validate_answer_type,
)
from thinktwice.reasoning import (
    BoundPredictor,
    CommonSettings,
    NonNegativeFloat,
    PositiveInt,
    TaskMethod,
    generate_chain,
    record_answer,
    register_method,
    run_sample,
)
from thinktwice.signatures.task import SignatureLike, Task
from thinktwice.voting import (
    MAX_CONSECUTIVE_FAILURES,
    Stop,
    VoteAggregator,
    compute_laplace_confidence,
    is_settled,
    resolve_stopping_rule,
    run_vote,
)
from thinktwice.voting.stopping import STOPPING_RULES, lead

Action = Literal["step", "finish", "subquestion", "reanswer", "rephrase"]  # A1 to A5
ACTIONS: tuple[Action, ...] = get_args(Action)
NEXT_ACTIONS = {
    "root": ("step", "finish", "subquestion", "rephrase"),
    "rephrase": ("step", "finish", "subquestion"),
    "subquestion": ("step", "finish", "subquestion", "reanswer"),
    "reanswer": ("step", "finish", "subquestion"),
    "step": ("step", "finish"),
}

# Actions with equal instructions and demos share a prefix in the server's cache.
STEP_INSTRUCTIONS = "Solve the problem in short numbered steps, one a line, then state the answer."
SUBQUESTION_INSTRUCTIONS = (
    "Solve the problem by asking and answering simpler questions, one a line."
)
REPHRASE_INSTRUCTIONS = (
    "Restate the problem on one line: each fact that it gives, then what it asks."
)
PROMPTS = {  # {action: (output field, instructions)}. The demos are at the end of this file.
    "step": ("first_steps", STEP_INSTRUCTIONS),
    "finish": ("steps", STEP_INSTRUCTIONS),
    "subquestion": ("subquestions", SUBQUESTION_INSTRUCTIONS),
    "reanswer": ("reworked_steps", STEP_INSTRUCTIONS),
    "rephrase": ("restated", REPHRASE_INSTRUCTIONS),
}
FINAL_SUBQUESTION_MARKER = "Now we can answer"

MAX_LINE_TOKENS = 128
SEARCH_BUDGET_FRACTION = 0.75
"""The search's fraction of the remaining budget. The rest is reserved for the discriminator."""
_LINE_LABEL = re.compile(r"\W*(Step|Question|Answer) \d+\W*?:\**", re.IGNORECASE)

Steps = Iterable[tuple[str, str]]


@register_method("rstar")
class RStar(TaskMethod):
    """Search over five reasoning actions, and return the best solution that passes a check.

    A call returns a prediction with the signature's outputs, `tree`, `verified`, `reward`, `score`
    and `check`.

    A solution's value is its answer's share of a vote, and its `reward` is the mean value along its
    path. With `stop="verified"`, that vote is among all solutions of the tree, and:

    - Rollouts run in batches of 1, 1, 2 and then `wave`, each followed by checks.
    - An answer with n failed checks, and fewer than n completions that reached it, is checked again
        only once it has 3ⁿ solutions.
    - `confidence` is (for + 1) / (for + against + 2). "For" counts the completions with the answer.
        "Against" is the larger of its failed checks and the completions with any one other answer.

    A search is repeatable, given `seed` and the same replies. If a subclass of `Discriminator`
    overrides `choose`, the search is fixed, by default with `stop="lead"`, and calls it once.

    Args:
        signature: The task, with one scalar answer field.
        rollouts: The maximum number of rollouts from the root to a solution.
        discriminator: The checking model, its name, or a `Discriminator`. By default the
            generator checks its own solutions, which gains little accuracy.
        actions: The enabled actions. "rephrase" applies only to the root, "reanswer" only follows
            "subquestion", and "subquestion" never follows "step".
        width: The maximum number of children per node for each of "step" and "subquestion".
        depth: The maximum number of actions in a solution.
        votes: The maximum number of samples that complete one partial solution. In a fixed
            search they vote. Otherwise each is a leaf.
        exploration: The UCT exploration constant.
        wave: The maximum number of concurrent rollouts.
        stop: "verified" checks solutions as they are found, until one is verified. A stopping
            rule of `MultiChainVote` selects a fixed search, which ends when the solutions'
            answers satisfy the rule, and checks them afterwards. "never" is the paper's.
        temperature: The generator's sampling temperature.
        seed: The seed for the order of actions, and for the discriminator's masks.
        budget: The limits for each call. The first rollout may use all tokens or cost. Later ones
            leave a quarter of the remainder for the checks.
        config: Model settings, such as `max_tokens`.

    Example:
        ```python
        RStar("question -> answer: int", discriminator="my-profile")(question=question).tree
        ```
    """

    _has_explicit_lead = False
    """Distinguishes stop="lead" from the default, whose `rule` is `lead` in stored digests."""

    def __init__(
        self,
        signature: SignatureLike,
        rollouts: PositiveInt = 32,
        discriminator: Discriminator | dspy.BaseLM | str | None = None,
        *,
        actions: Action | Iterable[Action] = ACTIONS,
        width: PositiveInt = 5,
        depth: PositiveInt = 5,
        votes: PositiveInt = 8,
        exploration: NonNegativeFloat = 2.0,
        wave: PositiveInt = 4,
        stop: Literal["verified"] | Stop = "verified",
        temperature: NonNegativeFloat = 0.8,
        seed: int | None = 0,
        budget: Budget | None = None,
        **config: Unpack[CommonSettings],
    ) -> None:
        super().__init__(signature, budget)
        validate_answer_type(self.task, "RStar")
        actions = [actions] if isinstance(actions, str) else list(actions)
        for action in actions:
            validate_option("Each item of actions", action, ACTIONS)
        if not {"step", "finish", "subquestion"} & {*actions}:
            raise ConfigError(
                f"actions={actions!r} cannot reach an answer. "
                "Add 'step', 'finish' or 'subquestion'."
            )
        self.widths: dict[str, int] = {
            action: width if action in ("step", "subquestion") else 1 for action in actions
        }
        self.rollouts, self.depth, self.votes, self.wave = rollouts, depth, votes, wave
        self.exploration = exploration
        if isinstance(stop, str):
            validate_option("stop", stop, ("verified", *STOPPING_RULES))
        self.rule = lead if stop == "verified" else resolve_stopping_rule(stop)
        if stop in ("lead", lead):
            self._has_explicit_lead = True
        self.temperature, self.seed = temperature, seed
        self.actions = {
            action: self.task.make_predictor(*prompt, **config)
            for action, prompt in PROMPTS.items()
        }
        if not isinstance(discriminator, Discriminator):
            discriminator = Discriminator(self.task.signature, discriminator, seed=seed, **config)
        self.discriminator = discriminator

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        # A subclass's own `choose` expects one call, with the solutions of a finished search.
        has_custom_choice = type(self.discriminator).choose is not Discriminator.choose
        is_fixed = self.rule is not lead or self._has_explicit_lead or has_custom_choice
        generator = ActionGenerator(
            self.task.copy_without_commentary(),
            self.actions,
            self.votes if is_fixed else 1,
            self.temperature,
            self.seed,
        )
        root = Node("root", "", inputs)
        policy = (NEXT_ACTIONS, self.widths, self.depth, self.exploration, random.Random(self.seed))
        search: UctSearch
        if is_fixed:
            search = UctSearch(root, generator.generate_child, *policy)
            result = await self._run_fixed_search(search)
        else:
            search = InterleavedSearch(root, generator.generate_child, *policy, self.votes)
            result = await self._run_interleaved_search(search)
        if result.stopped == "ceiling" and generator.has_failed:
            result.stopped = "failures"
        truncated_count = generator.truncated_count + _count_truncated_checks(result, search.leaves)
        result.set_details(TruncationDetails(truncated_count))
        if not search.leaves:
            result.chains = generator.failed_chains
        result.tree = root
        return result

    async def _run_interleaved_search(self, search: InterleavedSearch) -> MethodResult:
        """Alternate steps 2 and 3. The batches of rollouts grow as 1, 1, 2, 4, up to `wave`."""
        checks = InterleavedChecks(self.discriminator.make_checker(search.root.inputs))
        candidate_paths: dict[Chain, list[Node]] = {}
        stop_reason: StopReason | None = None
        while not stop_reason and (completed_count := search.root.visits) < self.rollouts:
            rollout_count = min(completed_count or 1, self.wave, self.rollouts - completed_count)
            # Nothing is reserved for a check until there is a solution to return.
            with track_usage(_get_search_budget() if search.leaves else None) as tracker:
                await search.run_rollouts(rollout_count)
                is_over_budget = _is_over_budget(tracker)
            new_leaves = search.leaves[len(candidate_paths) :]
            candidate_paths |= {_make_candidate(leaf): leaf.path for leaf in new_leaves}
            for candidate, leaf in zip(candidate_paths, search.leaves, strict=True):
                candidate.set_details(ScoreDetails(leaf.path_reward, leaf.confidence))
            stop_reason = await checks.check_candidates(list(candidate_paths))
            stop_reason = stop_reason or ("budget" if is_over_budget else None)
        result = await checks.select_winner()
        result.stopped = stop_reason or "ceiling"
        _mark_chosen_path(result, candidate_paths)
        return result

    async def _run_fixed_search(self, search: UctSearch) -> MethodResult:
        """Run steps 1 and 2 to their end, and then steps 3 and 4."""
        tracker = get_budget_tracker()
        if tracker.has_cost_limit or tracker.get_remaining().tokens < math.inf:
            await search.run_rollouts(1)  # One solution may need the whole budget.
        with track_usage(_get_search_budget()) as search_tracker:
            stop_reason = await self._run_fixed_rollouts(search, search_tracker)
        candidate_paths = {_make_candidate(leaf): leaf.path for leaf in search.leaves}
        outvoted_paths = {
            _prepend_ancestor_traces(chain, leaf): leaf.path[:-1]
            for leaf in search.leaves
            for chain in leaf.outvoted
        }
        result = await self.discriminator.choose(
            list(candidate_paths), search.root.inputs, list(outvoted_paths)
        )
        result.stopped = "budget" if result.stopped == "budget" else stop_reason
        _mark_chosen_path(result, candidate_paths | outvoted_paths)
        return result

    async def _run_fixed_rollouts(self, search: UctSearch, tracker: BudgetTracker) -> StopReason:
        """Run rollouts until the stopping rule holds or a limit is reached."""
        while True:
            if search.leaves and is_settled((await search.count_answers()).get_counts(), self.rule):
                return "settled"
            if _is_over_budget(tracker):
                return "budget"
            if not (remaining_count := self.rollouts - search.root.visits):
                return "ceiling"
            await search.run_rollouts(min(self.wave, remaining_count))


@dataclass
class ActionGenerator:
    """Step 1: applies the five actions for one question. Each action gives a node one child."""

    task: Task
    predictors: dict[str, dspy.Predict]
    max_votes: int
    temperature: float
    seed: int | None
    failed_chains: list[Chain] = field(default_factory=list)
    consecutive_failure_count: int = 0
    truncated_count: int = 0
    """The number of chains, over all leaf votes, that reached max_tokens."""

    @property
    def has_failed(self) -> bool:
        return self.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES

    async def generate_child(self, node: Node, action_key: ActionKey) -> Node | None:
        """Return the new child, or None if the completion is unusable or the request fails."""
        if self.has_failed:
            return None
        apply_action = {
            "step": self._propose_step,
            "finish": self._finish_solution,
            "subquestion": self._propose_subquestion,
            "reanswer": self._reanswer_subquestion,
            "rephrase": self._rephrase_question,
        }[action_key[0]]
        with open_sample_context((self.seed, node.action_keys, action_key), self.temperature):
            child = await run_sample(partial(apply_action, node))
        if isinstance(child, Node):
            self.consecutive_failure_count = 0
            return child
        if child:
            self._record_failed_chains([child])
        return None

    async def _propose_step(self, node: Node) -> Node | None:
        """A1: generate the next step. A step that states the answer is a leaf."""
        predictor = self._bind_predictor("step", node)
        options = _make_step_options(node.steps, "Write only the next step.")
        step = await _generate_line(predictor, options)
        if not step:
            return None
        steps = (*node.steps, ("", step))
        text = _format_steps(steps)
        trace = predictor.make_trace(text)
        match = find_answer(text, self.task.answer_annotation)
        if not (match and match.stated):
            return Node("step", step, node.inputs, steps, trace=trace)
        solution = Chain(text, reasoning=text, trace=trace)
        record_answer(self.task, solution, match)
        return await self._finish_solution(node, "step", [solution])

    async def _finish_solution(
        self, node: Node, action: Action = "finish", initial_chains: Iterable[Chain] = ()
    ) -> Node | None:
        """A2: generate the remaining steps. A1 evaluates its leaf with the same vote."""
        predictor = self._bind_predictor("finish", node)
        options = _make_step_options(node.steps, "Write the remaining steps.")
        return await self._generate_leaf(action, predictor, options, initial_chains)

    async def _propose_subquestion(self, node: Node) -> Node | None:
        """A3: generate a sub-question and its answer. A final sub-question is a leaf."""
        predictor, number = self._bind_predictor("subquestion", node), len(node.steps) + 1
        text = _format_subquestions(node.steps)
        options = _make_options(text, f"Question {number}:", "Ask only the next question.")
        subquestion = await _generate_line(predictor, options)
        if not subquestion:
            return None
        text = f"{text}\nQuestion {number}: {subquestion}".strip()
        if FINAL_SUBQUESTION_MARKER.lower() in subquestion.lower():
            options = _make_options(text, f"Answer {number}:", "Answer it.")
            options = replace(options, stop=("\nQuestion",))
            return await self._generate_leaf("subquestion", predictor, options)
        options = _make_options(text, f"Answer {number}:", "Answer only that question.")
        answer = await _generate_line(predictor, options)
        if not answer:
            return None
        steps = (*node.steps, (subquestion, answer))
        trace = predictor.make_trace(_format_subquestions(steps))
        return Node("subquestion", f"{subquestion} {answer}", node.inputs, steps, trace=trace)

    async def _reanswer_subquestion(self, node: Node) -> Node | None:
        """A4: answer the last sub-question again, with reasoning."""
        *earlier_steps, (subquestion, _) = node.steps
        predictor = self._bind_predictor("reanswer", node)
        options = _make_options(
            _format_steps(earlier_steps),
            f"Step {len(node.steps)}: {subquestion} Working it out,",
            f"Answer only this, showing the working: {subquestion}",
        )
        answer = await _generate_line(predictor, options)
        if not answer:
            return None
        steps = (*earlier_steps, (subquestion, answer[0].upper() + answer[1:]))
        trace = predictor.make_trace(_format_steps(steps))
        return Node("reanswer", answer, node.inputs, steps, trace=trace)

    async def _rephrase_question(self, node: Node) -> Node | None:
        """A5: restate the question as a list of conditions, for the whole subtree."""
        field_name = self.task.get_question_field(node.inputs)
        if not field_name:
            return None
        predictor = self._bind_predictor("rephrase", node)
        question = await _generate_line(predictor, CompletionOptions(), max_tokens=None)
        if not question:
            return None
        inputs = {**node.inputs, field_name: question}
        return Node("rephrase", question, inputs, trace=predictor.make_trace(question))

    async def _generate_leaf(
        self,
        action: Action,
        predictor: BoundPredictor,
        options: CompletionOptions,
        initial_chains: Iterable[Chain] = (),
    ) -> Node | None:
        """Sample complete solutions, and return the winner. Its vote share is step 2's reward."""
        aggregator = await VoteAggregator.from_chains(initial_chains)
        await run_vote(
            lambda sample_index: generate_chain(self.task, predictor, options),
            samples=self.max_votes,
            stop="quick",
            temperature=self.temperature,
            aggregator=aggregator,
        )
        self.truncated_count += sum(chain.truncated for chain in aggregator.chains)
        solution, vote_count = aggregator.get_result().winner, aggregator.leader_count
        if solution is None:
            self._record_failed_chains(aggregator.chains)
            return None
        return Node(
            action,
            solution.reasoning.removeprefix(options.previous_text).strip(),
            solution=solution,
            value=vote_count / aggregator.sample_count,
            confidence=compute_laplace_confidence(vote_count, aggregator.sample_count),
            outvoted=[group[0] for group in aggregator.ranking[1:]],
            trace=solution.trace,
        )

    def _bind_predictor(self, action: Action, node: Node) -> BoundPredictor:
        problems = DEMOS.get(get_task_answer_type(self.task).name, DEMOS["text"])
        demos = [(problem.question, problem.format_output(action)) for problem in problems]
        return BoundPredictor(self.predictors[action], node.inputs, demos)

    def _record_failed_chains(self, chains: list[Chain]) -> None:
        self.failed_chains += chains
        self.consecutive_failure_count += sum(chain.failure is not None for chain in chains)


async def _generate_line(
    predictor: BoundPredictor, options: CompletionOptions, max_tokens: int | None = MAX_LINE_TOKENS
) -> str:
    """Return one line, without a repeated label such as "Step 2:". Return "" if it is truncated."""
    completion = await predictor.complete(replace(options, stop=("\n",), max_tokens=max_tokens))
    if completion.truncated:
        return ""
    label = _LINE_LABEL.match(completion.text)
    return completion.text[label.end() if label else 0 :].strip()


def _make_options(previous_text: str, label: str, request: str) -> CompletionOptions:
    """Continue `previous_text` on a new line after `label`. Without prefill, send `request`."""
    return CompletionOptions(previous_text, f"\n{label}" if previous_text else label, request)


def _make_step_options(steps: tuple[tuple[str, str], ...], request: str) -> CompletionOptions:
    return _make_options(_format_steps(steps), f"Step {len(steps) + 1}:", request)


def _format_steps(steps: Steps) -> str:
    return "\n".join(f"Step {number}: {text}" for number, (_, text) in enumerate(steps, 1))


def _format_subquestions(steps: Steps) -> str:
    return "\n".join(
        f"Question {number}: {question}\nAnswer {number}: {answer}"
        for number, (question, answer) in enumerate(steps, 1)
    )


@dataclass
class UctSearch(TreeSearch):
    """Step 2: the rollouts' policy and reward."""

    next_actions: Mapping[str, Sequence[str]]
    """The actions that may follow each action."""
    widths: Mapping[str, int]
    """The maximum number of children per node for each action. An absent action is disabled."""
    max_depth: int
    exploration: float
    rng: random.Random

    def list_actions(self, node: Node) -> list[ActionKey]:
        """Return the actions that may follow `node`'s, each up to its width, in random order."""
        remaining_depth = self.max_depth - len(node.action_keys)
        actions = self.next_actions[node.action] if remaining_depth else ()
        if remaining_depth == 1 and "finish" in self.widths:
            actions = ("finish",)  # A partial solution at `max_depth` could not be completed.
        action_keys = [
            (action, index) for action in actions for index in range(self.widths.get(action, 0))
        ]
        self.rng.shuffle(action_keys)
        if node is self.root:  # "finish" is tried first, so that a small budget yields a solution.
            action_keys.sort(key=lambda action_key: action_key == ("finish", 0))
        return action_keys

    def select_child(self, node: Node) -> Node:
        """Return the child with the largest UCT score, Q/N + c·sqrt(ln N_parent / N)."""

        def compute_uct(child: Node) -> float:
            bonus = self.exploration * math.sqrt(math.log(node.visits) / child.visits)
            return self.estimate_value(child) + bonus

        return max(node.children, key=compute_uct)

    def estimate_value(self, node: Node) -> float:
        """Return the first term of the UCT score, Q/N."""
        return node.reward

    async def count_answers(self) -> VoteAggregator:
        """Return the vote of the leaves' solutions."""
        return await VoteAggregator.from_chains(
            leaf.solution for leaf in self.leaves if leaf.solution
        )

    def backpropagate_value(self, terminal_node: Node) -> None:
        """Add a leaf's vote share to Q along its path. Any other terminal node has value 0."""
        for node in (self.root, *terminal_node.path):
            node.total += terminal_node.value


@dataclass
class InterleavedSearch(UctSearch):
    """Step 2 between checks. A leaf is one sample, and the whole tree is the vote that values it.

    The search continues only while no answer is verified, so it prefers the subtrees that yield
    new answers to those that repeat rejected ones.
    """

    finish_width: int
    """The maximum number of "finish" children per node."""
    _first_solutions: set[Chain] = field(default_factory=set, init=False)
    """The first solution with each answer."""

    def __post_init__(self) -> None:
        if "finish" in self.widths:
            self.widths = {**self.widths, "finish": self.finish_width}
        super().__post_init__()

    def estimate_value(self, node: Node) -> float:
        """Return the number of new answers per rollout through `node`."""
        return sum(item.solution in self._first_solutions for item in node.walk()) / node.visits

    async def run_rollouts(self, rollout_count: int) -> None:
        """Run the rollouts, and update all values, since new solutions change every vote share."""
        await super().run_rollouts(rollout_count)
        answers = await self.count_answers()
        self._first_solutions = {group[0] for group in answers.ranking}
        for leaf in self.leaves:
            assert leaf.solution
            vote_count = len(answers.get_group(leaf.solution))
            leaf.value = vote_count / len(self.leaves)
            leaf.confidence = compute_laplace_confidence(vote_count, len(self.leaves))
        for node in self.root.walk():
            node.total = sum(item.value * item.visits for item in node.walk())


def _is_over_budget(tracker: BudgetTracker) -> bool:
    return tracker.exhausted or "cost" in tracker.reached_limits


def _mark_chosen_path(result: MethodResult, paths: Mapping[Chain, list[Node]]) -> None:
    if result.winner and result.winner in paths:
        for node in paths[result.winner]:
            node.chosen = True


def _get_search_budget() -> Budget:
    tracker = get_budget_tracker()
    samples, tokens, seconds = (
        None if remaining == math.inf else remaining * SEARCH_BUDGET_FRACTION
        for remaining in tracker.get_remaining()
    )
    cost = tracker.remaining_cost * SEARCH_BUDGET_FRACTION
    return Budget(
        samples=None if samples is None else max(int(samples), 1),
        tokens=None if tokens is None else max(int(tokens), 1),
        seconds=None if seconds is None else max(seconds, 1e-9),
        cost=max(cost, 1e-12) if tracker.has_cost_limit else None,
    )


def _make_candidate(leaf: Node) -> Chain:
    assert leaf.solution
    candidate = _prepend_ancestor_traces(leaf.solution, leaf)
    candidate.set_details(ScoreDetails(reward=leaf.path_reward, confidence=leaf.confidence))
    return candidate


def _prepend_ancestor_traces(chain: Chain, leaf: Node) -> Chain:
    """Return a copy of `chain` whose trace starts with the traces of `leaf`'s ancestors."""
    ancestor_trace = [entry for node in leaf.path[:-1] for entry in node.trace]
    return replace(chain, trace=[*ancestor_trace, *chain.trace])


def _count_truncated_checks(result: MethodResult, leaves: list[Node]) -> int:
    """Return the discriminator's `truncated_count`, without the candidates that it includes."""
    details = result.get_details(TruncationDetails)
    candidate_count = sum(leaf.solution.truncated for leaf in leaves if leaf.solution)
    return details.truncated_count - candidate_count if details else 0


@dataclass(frozen=True)
class Demo:
    """A solved problem that can be formatted as a demo for each of the five actions."""

    question: str
    rephrased_question: str
    steps: tuple[tuple[str, str], ...]
    answer: str

    def format_output(self, action: Action) -> str:
        if action == "rephrase":
            return self.rephrased_question
        *earlier_steps, (subquestion, answer) = self.steps
        steps = (*earlier_steps, (f"{FINAL_SUBQUESTION_MARKER}: {subquestion}", answer))
        format_steps = _format_subquestions if action == "subquestion" else _format_steps
        return f"{format_steps(steps)}\nThe answer is {self.answer}."


DEMOS: dict[str, tuple[Demo, ...]] = {  # by `AnswerType.name`
    "number": (
        Demo(
            "A baker had 50 rolls. She sold 14 and packed the rest in bags of 4. "
            "How many bags did she fill?",
            "A baker had 50 rolls. She sold 14 rolls. She packed the remaining rolls in bags. "
            "Each bag holds 4 rolls. How many bags did she fill?",
            (
                ("How many rolls were left?", "She had 50 - 14 = 36 rolls left."),
                ("How many bags did she fill?", "She filled 36 / 4 = 9 bags."),
            ),
            "9",
        ),
        Demo(
            "Ravi buys 3 red and 5 blue pens at $2 each. How much does he pay?",
            "Ravi buys 3 red pens. He buys 5 blue pens. Each pen costs $2. How much does he pay?",
            (
                ("How many pens does he buy?", "He buys 3 + 5 = 8 pens."),
                ("How much does he pay?", "He pays 8 * 2 = 16 dollars."),
            ),
            "16",
        ),
    ),
    "boolean": (
        Demo(
            "Could a snail cross a football pitch in one minute?",
            "A snail has one minute. It must cross a football pitch. Is it fast enough?",
            (
                ("How far does a snail go in a minute?", "A snail goes about 10 cm in a minute."),
                ("Could it cross the pitch?", "A pitch is about 100 m long, which is much more."),
            ),
            "No",
        ),
        Demo(
            "Would a cork float on olive oil?",
            "A cork is put on olive oil. Does it float?",
            (
                ("How dense are they?", "Cork is about 0.2 g/ml, and olive oil 0.9 g/ml."),
                ("Would the cork float?", "The less dense of the two floats, and that is cork."),
            ),
            "Yes",
        ),
    ),
    "choice": (
        Demo(
            "A bus goes 90 km in 2 hours. How far does it go in 3? (A) 120 km (B) 135 km",
            "A bus goes 90 km in 2 hours. Its speed is steady. How far does it go in 3 hours? "
            "(A) 120 km (B) 135 km",
            (
                ("How fast is the bus?", "The bus goes 90 / 2 = 45 km an hour."),
                ("How far does it go in 3 hours?", "It goes 45 * 3 = 135 km."),
            ),
            "B",
        ),
    ),
    "math": (
        Demo(
            "A circle has area $9\\pi$. What is its circumference?",
            "The shape is a circle. Its area is $9\\pi$. What is its circumference?",
            (
                ("What is the radius?", "Since $\\pi r^2 = 9\\pi$, the radius is $3$."),
                ("What is the circumference?", "The circumference is $2\\pi r = 6\\pi$."),
            ),
            "$\\boxed{6\\pi}$",
        ),
    ),
    "text": (
        Demo(
            "What language is spoken in the country whose capital is Lisbon?",
            "A country has Lisbon as its capital. What language is spoken there?",
            (
                ("Which country is it?", "Lisbon is the capital of Portugal."),
                ("What language is spoken there?", "People in Portugal speak Portuguese."),
            ),
            "Portuguese",
        ),
    ),
}
