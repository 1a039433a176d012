"""Concurrent tree search with lazy expansion. A subclass supplies the policy and the reward."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from thinktwice.core.chain import Chain, TraceEntry
from thinktwice.core.event_loop import gather_or_cancel
from thinktwice.core.values import convert_to_json

ActionKey = tuple[str, int]
"""An action's name, and the index of the child among those that the action gives one node."""


@dataclass(eq=False, repr=False)
class Node:
    """A partial or complete solution in the search tree, which is a prediction's `tree`."""

    action: str
    """The action that generated this node, or "root"."""
    text: str
    """The text that the action generated."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """The call's inputs. Below a "rephrase" node, they contain the rephrased question."""
    steps: tuple[tuple[str, str], ...] = ()
    """The partial solution, as (sub-question or "", step text) pairs."""
    solution: Chain | None = None
    """The complete solution, if this node is a leaf."""
    value: float = 0.0
    """For a leaf, its answer's share of the vote that evaluated it."""
    confidence: float = 0.0
    """That share, with Laplace smoothing."""
    outvoted: list[Chain] = field(default_factory=list)
    """One chain for each other answer in that vote."""
    trace: list[TraceEntry] = field(default_factory=list)
    parent: Node | None = None
    action_keys: tuple[ActionKey, ...] = ()
    """The actions from the root to this node."""
    untried_actions: list[ActionKey] = field(default_factory=list)
    children: list[Node] = field(default_factory=list)
    visits: int = 0
    total: float = 0.0
    """The sum of the values that were backpropagated through this node."""
    chosen: bool = False
    """Whether this node is on the path to the returned solution."""

    @property
    def reward(self) -> float:
        """The mean value of the rollouts through this node."""
        return self.total / self.visits if self.visits else 0.0

    @property
    def path(self) -> list[Node]:
        """The nodes from a child of the root down to this node."""
        return [*self.parent.path, self] if self.parent else []

    @property
    def path_reward(self) -> float:
        """The mean reward of the nodes in `path`."""
        return fmean(node.reward for node in self.path)

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants, in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def to_json(self) -> dict[str, Any]:
        """Return this subtree as JSON-compatible data."""
        names = ("action", "text", "visits", "reward", "chosen", "children")
        return convert_to_json({name: getattr(self, name) for name in names})

    def __repr__(self) -> str:
        return f"Node({self.action}, visits={self.visits}, reward={self.reward:.2f})"


@dataclass
class TreeSearch(ABC):
    """The search state for one question. A child is generated only when a rollout selects it."""

    root: Node
    generate_child: Callable[[Node, ActionKey], Coroutine[Any, Any, Node | None]]
    leaves: list[Node] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.root.untried_actions = self.list_actions(self.root)

    @abstractmethod
    def list_actions(self, node: Node) -> list[ActionKey]:
        """Return the actions that may expand `node`. The last one is tried first."""

    @abstractmethod
    def select_child(self, node: Node) -> Node:
        """Return the child that a rollout descends to, once `node` has no untried action."""

    @abstractmethod
    def backpropagate_value(self, terminal_node: Node) -> None:
        """Record the result of a rollout that ended at `terminal_node`."""

    async def run_rollouts(self, rollout_count: int) -> None:
        """Run a batch of rollouts concurrently, one expansion each at a time.

        Selection, merging and backpropagation happen in rollout order, so the tree does not depend
        on timing. A visit is counted before its value is known, which acts as a virtual loss and
        spreads the rollouts over the tree.
        """
        self.root.visits += rollout_count
        current_nodes = [self.root] * rollout_count
        while True:
            current_nodes = [self._select_node(node) for node in current_nodes]
            expansions = []
            for index, node in enumerate(current_nodes):
                if node.untried_actions:
                    expansions.append((index, node, node.untried_actions.pop()))
            if not expansions:
                break
            children = await gather_or_cancel(
                self.generate_child(node, action_key) for _, node, action_key in expansions
            )
            for (index, node, action_key), child in zip(expansions, children, strict=True):
                if child:
                    current_nodes[index] = self._add_child(node, action_key, child)
                    current_nodes[index].visits += 1
        for terminal_node in current_nodes:
            self.backpropagate_value(terminal_node)

    def _select_node(self, node: Node) -> Node:
        """Descend from `node` to a node that has an untried action or no children."""
        while node.children and not node.untried_actions:
            node = self.select_child(node)
            node.visits += 1
        return node

    def _add_child(self, parent: Node, action_key: ActionKey, child: Node) -> Node:
        """Attach and return `child`, or return the existing sibling that equals it."""
        for sibling in parent.children:
            if (sibling.action, sibling.text.split()) == (child.action, child.text.split()):
                return sibling
        child.parent, child.action_keys = parent, (*parent.action_keys, action_key)
        parent.children.append(child)
        if child.solution:
            self.leaves.append(child)
        else:
            child.untried_actions = self.list_actions(child)
        return child
