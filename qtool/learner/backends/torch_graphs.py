"""Tracing a function into a plain list of PyTorch operations, and shortening that list.

For a small network, nearly all of an update's time is in Keras's and autograd's bookkeeping. A
trace has none of it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from qtool.plugin import Tensor

aten = torch.ops.aten

# Below this, threads gain nothing. On a busy machine they wait for each other at every operation.
_MIN_SIZE_FOR_THREADS = 2**16
# These return their first argument, if the result has its shape and its type.
_MAY_DO_NOTHING = {aten.alias, aten.detach, aten.lift_fresh_copy, aten._to_copy, aten.slice}
_MAY_DO_NOTHING |= {aten.reshape, aten.expand}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default}
_RESHAPES |= {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
_FILLS = {aten.ones_like: torch.ones, aten.zeros_like: torch.zeros, aten.new_zeros: torch.zeros}
_ELEMENTWISE = {aten.add, aten.sub, aten.mul, aten.div, aten.pow, aten.sqrt, aten.relu}
# The function of the same name in `torch` takes the same arguments, and is quicker to call.
_DIRECT = "abs add addmm amax argmax bmm cat clamp div eq exp floor_divide ge gt le log lt maximum "
_DIRECT += "mean minimum mm mul ne neg permute pow relu remainder reshape select sgn sigmoid sqrt "
_DIRECT += "stack sub sum t tanh transpose where"


def trace(function: Callable[..., Any], examples: list[Tensor]) -> tuple[Callable[..., Any], bool]:
    """Return the function for arguments like these, and whether it draws random numbers.

    Tensors without values are traced, so code that depends on a value raises an exception.
    """
    module = _graph_of(function, examples)
    if any(map(_changes_a_tensor, module.graph.nodes)):
        module = _graph_of(torch.func.functionalize(module), examples)
    is_random = any(map(_is_random, module.graph.nodes))
    if not any(_changes_a_tensor(node) or _is_dynamic(node) for node in module.graph.nodes):
        _simplify(module)
        _reuse_memory(module)
        _call_directly(module)
    module.recompile()
    forward = module.forward
    is_small = max(map(_size, module.graph.nodes)) < _MIN_SIZE_FOR_THREADS

    def call(*arguments: Tensor) -> Sequence[Tensor]:
        threads = torch.get_num_threads() if is_small else 1
        try:
            if threads > 1:
                torch.set_num_threads(1)
            with torch.inference_mode():
                return forward(*arguments)
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    return call, is_random


def _graph_of(function: Callable[..., Any], examples: list[Tensor]) -> Any:
    copies = [example.clone() for example in examples]  # two views of one tensor would be merged
    tracer = make_fx(lambda *a: function(*a), tracing_mode="fake", _allow_non_fake_inputs=True)
    return tracer(*copies)


def _changes_a_tensor(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _is_dynamic(node: Node) -> bool:
    """Whether a result depends on strides, or its size or a Python number on a tensor's value."""
    if _operator(node) is aten.as_strided:
        return True
    made = node.meta.get("val")
    return any(isinstance(n, torch.SymInt | torch.SymFloat) for n in getattr(made, "shape", [made]))


def _size(node: Node) -> int:
    size = node.meta["val"].numel() if isinstance(node.meta.get("val"), torch.Tensor) else 0
    return size if isinstance(size, int) else 0


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _operator(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _simplify(module: GraphModule) -> None:
    """Skip what does nothing, compute constants once, and compute nothing twice."""
    graph, seen = module.graph, dict[str, Node]()
    constants: dict[Node, Any] = {}
    for node in list(graph.nodes):
        if node.op == "get_attr":
            constants[node] = operator.attrgetter(node.target)(module)
        if node.op != "call_function" or _is_random(node):
            continue
        made = node.meta.get("val")
        if node.target in _RESHAPES:  # not a view, as what is skipped may change the strides
            first = node.args[0]
            source = first.args[0] if _operator(first) is aten.reshape else first
            node.target, node.args = aten.reshape.default, (source, [*made.shape])
        key = repr((node.target, node.args, node.kwargs))  # a node is shown by its unique name
        same = _input_that_equals(node) or seen.setdefault(key, node)
        if same is not node:
            node.replace_all_uses_with(same)
        elif fill := _FILLS.get(_operator(node)):
            constants[node] = fill(made.shape, dtype=made.dtype, device=made.device)
        elif all(given in constants for given in node.all_input_nodes):
            arguments, keywords = map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*arguments, **keywords)
    for node, value in constants.items():
        if node.op == "call_function" and isinstance(value, torch.Tensor):
            setattr(module, name := f"constant_{node.name}", value)
            node.op, node.target, node.args, node.kwargs = "get_attr", name, (), {}
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not (node.users or _is_random(node)):
            graph.erase_node(node)


def _input_that_equals(node: Node) -> Node | None:
    kind = _operator(node)
    first: Any = next(iter(node.args), None)
    if kind is aten.t and _operator(first) is aten.t:
        return first.args[0]
    if kind in _MAY_DO_NOTHING or (kind is aten.clone and not node.kwargs):
        return first if _are_alike(first, node) else None
    return None


def _reuse_memory(module: GraphModule) -> None:
    """Compute in place on an intermediate result that nothing else reads."""

    def is_spare(given: Any, node: Node) -> bool:
        is_new = _operator(given) in {*_ELEMENTWISE, aten.mm}  # and so not a view of another
        return is_new and len(given.users) == 1 and _are_alike(given, node)

    for node in reversed(module.graph.nodes):
        if (kind := _operator(node)) not in _ELEMENTWISE or node.kwargs or len(node.args) > 2:
            continue
        if kind in (aten.add, aten.mul) and is_spare(node.args[1], node):
            node.args = node.args[::-1]
        if is_spare(node.args[0], node):
            node.op, node.target = "call_method", f"{kind.__name__}_"


def _are_alike(first: Node, second: Node) -> bool:
    given, made = first.meta.get("val"), second.meta["val"]
    return all(getattr(given, a, None) == getattr(made, a) for a in ("shape", "dtype", "device"))


def _call_directly(module: GraphModule) -> None:
    for node in module.graph.nodes:
        kind = _operator(node)
        # `torch.add` would read a third argument as the number to add.
        if kind in (aten.add, aten.sub) and len(node.args) > 2:
            continue
        if kind and kind.__name__ in _DIRECT.split():
            node.target = getattr(torch, kind.__name__)
        elif node.op == "get_attr":  # a plain attribute is found sooner than a module's buffer
            vars(module)[node.target] = operator.attrgetter(node.target)(module)
