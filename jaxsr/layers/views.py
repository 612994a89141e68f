"""Views of one block of a `Stack`, which read and write one row of its stacked arrays.

A view is an instance of a subclass of the module or variable that it refers to, so it can be
called and passed to NNX and JAX functions. Copies that those make are not linked to the stack.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from flax.core import FrozenDict

from jaxsr._utils.types import PyTree
from jaxsr.layers.base import annotate_layer

_NODE_TYPES = (nnx.Pytree, nnx.Variable)
_ARRAY_TYPES = (jax.Array, np.ndarray)


class Row(NamedTuple):
    """One index along the leading axis that `stack` adds to its arrays."""

    stack: Any
    block_index: int


Rows = tuple[Row, ...]
"""One row for each stack around a layer, outermost first."""


@dataclasses.dataclass(eq=False)
class _Link:
    """What a view refers to. With no `rows`, the view is an alias of `source`.

    Attributes:
        children: the views of the attributes of `source`, by the attribute's `id`.
        sliced_value: the stacked value from which a variable's view was created.
    """

    source: Any
    rows: Rows
    children: dict[int, Any] = dataclasses.field(default_factory=dict)
    sliced_value: Any = None


_LINKS: dict[int, _Link] = {}  # By the `id` of each live view.


def get_source(node: Any) -> tuple[Any, Rows]:
    """Returns the source and the rows of the view `node`, or `(node, ())` if it is no view."""
    link = _LINKS.get(id(node))
    if link is None:
        return node, ()
    return link.source, link.rows


def create_view(source: Any, rows: Rows) -> Any:
    """Returns a view of `rows` of the module or variable `source`."""
    if not rows:
        return source
    link = _Link(source, rows)
    view_type = _get_view_type(_get_plain_type(source))
    if isinstance(source, nnx.Variable):
        link.sliced_value = source.get_raw_value()
        view = view_type.from_metadata(_slice_rows(link.sliced_value, rows), source.get_metadata())
    else:
        view = object.__new__(view_type)
    _register_view(view, link)
    return view


def extract_block(blocks: Any, rows: Rows) -> Any:
    """Returns a copy of `rows` of `blocks`. Existing views of those rows then refer to the copy."""
    graph, state = nnx.split(blocks)
    block = nnx.merge(graph, _slice_rows(state, rows))
    pairs = zip(nnx.iter_graph(blocks), nnx.iter_graph(block), strict=True)
    copies = {id(node): copy for (_, node), (_, copy) in pairs}
    for link in list(_LINKS.values()):
        if link.rows[: len(rows)] == rows and id(link.source) in copies:
            link.source = copies[id(link.source)]
            link.rows = _replace_stacks(link.rows[len(rows) :], copies)
    return block


def write_rows(source: Any, rows: Rows, value: Any) -> bool:
    """Copies the arrays of `value` into `rows` of the module or variable `source`.

    As with an item of a list, existing views of those rows keep the previous arrays, and a module
    `value` becomes a view of those rows, unless it is already a view of other rows.

    Returns:
        False, with nothing written, if `value` differs from those rows in more than array values.
    """
    value_source, value_rows = get_source(value)
    if value_source is source and value_rows == rows:
        return True
    if _describe_structure(create_view(source, rows)) != _describe_structure(value):
        return False
    new_arrays = jax.tree.leaves(nnx.state([value]))
    extract_block(source, rows)
    stacked_arrays, structure = jax.tree.flatten(nnx.state([source]))
    pairs = zip(stacked_arrays, new_arrays, strict=True)
    updated = [_set_rows(stacked, rows, array) for stacked, array in pairs]
    nnx.update([source], jax.tree.unflatten(structure, updated))
    if not value_rows:
        _convert_to_view(value_source, source, rows)
    return True


def _convert_to_view(node: Any, source: Any, rows: Rows) -> None:
    """Turns `node`, and each module in it, into a view of `rows` of `source`.

    A plain `nnx.Variable` has no slot for the weak reference that a view needs. It keeps its own
    array, and the module that held it returns a view of the stacked variable instead.
    """
    sources_by_path = dict(nnx.iter_graph([source]))
    pairs = []
    for path, child in nnx.iter_graph([node]):
        if isinstance(child, _NODE_TYPES) and id(child) not in _LINKS and path in sources_by_path:
            pairs.append((child, sources_by_path[path]))
    sources_by_id = {id(child): child_source for child, child_source in pairs}
    for link in list(_LINKS.values()):  # Redirect the existing views of `node`.
        if id(link.source) in sources_by_id:
            link.source = sources_by_id[id(link.source)]
            link.rows = rows + _replace_stacks(link.rows, sources_by_id)
    for child, child_source in pairs:
        if hasattr(type(child), "__weakref__"):
            object.__setattr__(child, "__class__", _get_view_type(_get_plain_type(child)))
            _register_view(child, _Link(child_source, rows))


def _register_view(view: Any, link: _Link) -> None:
    _LINKS[id(view)] = link
    weakref.finalize(view, _LINKS.pop, id(view))


def _replace_stacks(rows: Rows, replacements: dict[int, Any]) -> Rows:
    """Returns `rows`, with each stack whose `id` is a key of `replacements` replaced."""
    return tuple(Row(replacements.get(id(stack), stack), index) for stack, index in rows)


def resolve_aliases(value: Any) -> Any:
    """Returns `value`, with each view of a now unstacked block replaced by that block."""
    source, rows = get_source(value)
    if rows:
        return value
    if source is value and isinstance(value, nnx.Pytree):
        for name, child in list(vars(value).items()):
            resolved_child = resolve_aliases(child)
            if resolved_child is not child:
                setattr(value, name, resolved_child)
    return source


def unstack_source(node: Any) -> Any:
    """Unstacks every stack around the view `node`, and returns the node that it then refers to."""
    source, rows = get_source(node)
    for _ in range(len(rows)):
        if rows:
            rows[0].stack.unstack()
        source, rows = get_source(node)
    return source


def _get_view_attribute(view: Any, name: str) -> Any:
    link = _LINKS.get(id(view))
    if link is not None:
        attributes = vars(link.source)
        if name == "__dict__":
            return {key: _get_child(link, value) for key, value in attributes.items()}
        if name in attributes:
            return _get_child(link, attributes[name])
    return _get_plain_type(view).__getattribute__(view, name)


def _set_view_attribute(view: Any, name: str, value: Any) -> None:
    source, rows = get_source(view)
    if source is view:
        _get_plain_type(view).__setattr__(view, name, value)
    elif not (rows and _write_attribute(source, rows, name, value)):
        source = unstack_source(view)
        setattr(source, name, annotate_layer(resolve_aliases(value)))


def _delete_view_attribute(view: Any, name: str) -> None:
    source = unstack_source(view)
    if source is view:
        _get_plain_type(view).__delattr__(view, name)
    else:
        delattr(source, name)


def _forward_to_row(name: str, *, writes: bool) -> Callable[..., Any]:
    """Returns a method of a variable's view that runs `Variable.<name>` on the current row."""

    def run_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        source, rows = get_source(self)
        plain_type = _get_plain_type(self)
        if source is self:
            return getattr(plain_type, name)(self, *args, **kwargs)
        variable = source.copy(_slice_rows(source.get_raw_value(), rows))
        structure = _describe_structure(variable)
        result = getattr(variable, name)(*args, **kwargs)
        if writes and rows and _describe_structure(variable) == structure:
            updated = jax.tree.map(
                lambda stacked, row_value: _set_rows(stacked, rows, row_value),
                source.get_raw_value(),
                variable.get_raw_value(),
            )
            source.set_raw_value(updated)
        elif writes:
            unstack_source(self).copy_from(variable)
        # Flattening reads the stored value. A view from outside a transformation cannot be updated.
        with contextlib.suppress(errors.TraceContextError):
            plain_type.set_raw_value(self, variable.get_raw_value())
        return result

    return run_method


@functools.cache
def _get_view_type(plain_type: type) -> Any:
    """Creates the type of views of `plain_type`. A mixin would prevent assigning `__class__`."""
    namespace: dict[str, Any] = {
        "__module__": plain_type.__module__,
        "__qualname__": plain_type.__qualname__,
        "_plain_type": plain_type,
    }
    if issubclass(plain_type, nnx.Variable):
        if not hasattr(plain_type, "__weakref__"):
            namespace["__slots__"] = ("__weakref__",)
        for name in ("get_value", "get_raw_value"):
            namespace[name] = _forward_to_row(name, writes=False)
        setters = ("set_value", "set_raw_value", "update_from_state", "copy_from")
        for name in (*setters, "set_metadata", "del_metadata"):
            namespace[name] = _forward_to_row(name, writes=True)
    else:
        namespace["__getattribute__"] = _get_view_attribute
        namespace["__setattr__"] = _set_view_attribute
        namespace["__delattr__"] = _delete_view_attribute
    metaclass: Any = type(plain_type)
    return metaclass(plain_type.__name__, (plain_type,), namespace)


def _get_plain_type(node: Any) -> Any:
    return vars(type(node)).get("_plain_type", type(node))


def _get_child(link: _Link, value: Any) -> Any:
    """Returns `link.rows` of `value`, which is an attribute of `link.source`."""
    if not link.rows:
        return value
    if isinstance(value, _ARRAY_TYPES):
        return _slice_rows(value, link.rows)
    if isinstance(value, _NODE_TYPES):
        if not _is_current_view(link.children.get(id(value)), value, link.rows):
            link.children[id(value)] = create_view(value, link.rows)
        return link.children[id(value)]
    if not any(map(nnx.is_data, jax.tree.leaves(value, is_leaf=nnx.is_data))):
        return value
    # An assignment to a plain container could not reach the stack, so those become immutable.
    children = jax.tree.map(functools.partial(_get_child, link), value, is_leaf=nnx.is_data)
    return _freeze_containers(children)


def _freeze_containers(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_freeze_containers, value))
    if type(value) is dict:
        return FrozenDict({key: _freeze_containers(item) for key, item in value.items()})
    return value


def _is_current_view(view: Any, source: Any, rows: Rows) -> bool:
    link = _LINKS.get(id(view))
    if link is None or link.source is not source or link.rows != rows:
        return False
    return not isinstance(source, nnx.Variable) or link.sliced_value is source.get_raw_value()


def _write_attribute(source: Any, rows: Rows, name: str, value: Any) -> bool:
    """Applies `write_rows` to the attribute `name` of `source`, which may have any type."""
    if name not in vars(source):
        return False
    current = vars(source)[name]
    if isinstance(current, _NODE_TYPES):
        return write_rows(current, rows, value)
    if not isinstance(current, _ARRAY_TYPES):
        return type(current) in (bool, int, float, str) and current == value
    if _describe_structure(_slice_rows(current, rows)) != _describe_structure(value):
        return False
    setattr(source, name, _set_rows(current, rows, value))
    return True


def _describe_structure(node: Any) -> Any:
    """Returns a value that is equal for nodes that differ only in the values of their arrays."""
    if isinstance(node, _ARRAY_TYPES):
        return node.shape, jax.typeof(node).dtype
    if isinstance(node, nnx.Variable):
        value = _describe_structure(node.get_raw_value())
        return _get_plain_type(node), node.get_metadata(), value
    if isinstance(node, nnx.Pytree):
        attributes = {key: x for key, x in vars(node).items() if not key.startswith("_pytree")}
        return _get_plain_type(node), _describe_structure(attributes)
    if isinstance(node, dict | FrozenDict):
        return {key: _describe_structure(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_describe_structure(value) for value in node]
    return node


def _slice_rows(tree: PyTree, rows: Rows) -> Any:
    if not rows:
        return tree
    index = tuple(row.block_index for row in rows)
    with jax.ensure_compile_time_eval():  # A view may outlive the trace that first reads it.
        return jax.tree.map(lambda stacked: stacked[index], tree)


def _set_rows(stacked: Any, rows: Rows, value: Any) -> jax.Array:
    return jnp.asarray(stacked).at[tuple(row.block_index for row in rows)].set(value)
