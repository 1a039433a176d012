import dspy

from thinktwice.core.module_tree import list_predictors, walk_submodules


class Container(dspy.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


def test_list_predictors_enters_compiled_modules_and_nested_containers():
    first, second = dspy.Predict("a -> b"), dspy.Predict("b -> c")
    root = Container(inner=Container(step=first, _compiled=True), grid=[[first, second]])
    assert list_predictors(root) == [first, second]


def test_walk_submodules_yields_dspy_names_and_stops_at_leaves():
    shared, leaf = dspy.Predict("a -> b"), Container(step=dspy.Predict("a -> b"))
    root = Container(steps=[Container(step=shared)], by_name={"leaf": leaf}, alias=shared)
    names = [name for name, _ in walk_submodules(root, is_leaf=lambda module: module is leaf)]
    assert names == ["steps[0]", "steps[0].step", "by_name['leaf']"]
