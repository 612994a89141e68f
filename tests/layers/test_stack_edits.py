"""An edit to a block of a stack changes the network as the same edit to a list of blocks does."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsr
from jaxsr.layers import RCAB, ChannelAttention, Conv, ResidualBlock, Stack
from tests.support.helpers import assert_close, build_random_model, build_randomized

X = np.random.default_rng(0).normal(size=(2, 3, 5, 4)).astype(np.float32)


class Affine(nnx.Module):
    def __init__(self, rngs):
        self.kernel = nnx.Param(jax.random.normal(rngs.params(), (4, 4)))

    def __call__(self, x):
        return x @ self.kernel[...]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first = Affine(rngs)
        self.others = nnx.List([Affine(rngs)])
        self.offset = jnp.ones((1, 1, 1, 4))
        self.gain = 0.5

    def __call__(self, x):
        y = jnp.tanh(self.first(x))
        for layer in self.others:
            y = layer(y)
        return x + self.gain * y + self.offset


class Group(nnx.Module):
    def __init__(self, rngs):
        self.body = Stack(Block, 3, rngs=rngs)

    def __call__(self, x):
        return 0.7 * self.body(x)


class ListGroup(Group):
    def __init__(self, blocks):
        self.body = Chain(blocks)


class Chain(nnx.List):
    def __call__(self, x):
        for layer in self:
            x = layer(x)
        return x


def create_module(cls, seed):
    return cls(nnx.Rngs(seed))


@functools.cache
def get_template():
    return Stack(Group, 2, rngs=nnx.Rngs(0))


def create_stack_and_reference():
    """Returns nested stacks, and nested lists of the same blocks."""
    stack = nnx.clone(get_template())

    def slice_block(*index):
        return jax.tree.map(lambda array: array[index], stack.blocks.body.blocks)

    return stack, Chain([ListGroup([slice_block(i, j) for j in range(3)]) for i in range(2)])


def assign_values(groups):
    groups[0].body[1].first.kernel[...] = jnp.zeros((4, 4))


def multiply_in_place(groups):
    groups[-1].body[-1].others[0].kernel[1:3] *= 3


def assign_through_two_references(groups):
    first = groups[1].body[0].first.kernel
    second = groups[1].body[0].first.kernel
    first[0] = 1.0
    second[1] = 2.0


def assign_while_iterating(groups):
    for group in groups:
        for block in group.body[1:]:
            block.first.kernel.set_value(-block.first.kernel[...])


def assign_variable_and_constant(groups):
    groups[0].body[2].first.kernel = nnx.Param(jnp.eye(4))
    groups[0].body[2].offset += 2


def assign_layer(groups):
    groups[0].body[1].first = create_module(Affine, 1)


def assign_block(groups):
    groups[0].body[1] = create_module(Block, 1)


def assign_slice(groups):
    groups[1].body[:2] = [create_module(Block, 1), create_module(Block, 2)]


def swap_blocks(groups):
    groups[0].body[0], groups[1].body[2] = groups[1].body[2], groups[0].body[0]


def restore_one_of_two_layers(groups):
    saved = groups[0].body[1].first
    groups[0].body[1].first = create_module(Affine, 1)
    groups[0].body[2].first = create_module(Affine, 2)
    groups[0].body[1].first = saved


def write_back(groups):
    group = groups[1]
    block = group.body[0]
    block.first.kernel[...] *= 2
    group.body[0] = block
    groups[1] = group


def edit_block_after_assignment(groups):
    block = nnx.clone(groups[0].body[0])
    kernel = block.others[0].kernel
    groups[0].body[1] = block
    block.first.kernel[...] *= -1
    kernel[...] += 1


def edit_new_block_after_assignment(groups):
    block = create_module(Block, 1)
    layer = block.first
    groups[1].body[1] = block
    layer.kernel[...] *= -1
    block.others[0].kernel[...] += 1


def edit_group_after_assignment(groups):
    group = nnx.clone(groups[0])
    block = group.body[2]
    groups[1] = group
    group.body[0].first.kernel[...] *= -1
    block.first.kernel[...] += 1


def edit_layer_after_restoring(groups):
    saved = groups[0].body[1].first
    groups[0].body[1].first = create_module(Affine, 1)
    groups[0].body[1].first = saved
    saved.kernel[...] *= -1


def update_state(groups):
    nnx.update(groups[0].body[1], nnx.state(create_module(Block, 1)))
    nnx.update(groups[1].body[1].first, {"kernel": jnp.eye(4)})


def run_optimizer(groups):
    block = groups[1].body[1]
    optimizer = nnx.Optimizer(block, optax.sgd(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(block, optimizer):
        optimizer.update(block, nnx.grad(lambda block: block(X).sum())(block))

    step(block, optimizer)
    step(block, optimizer)


def assign_setting(groups):
    groups[0].body[1].gain = 0


def assign_other_type(groups):
    groups[1].body[0] = create_module(Affine, 1)


def assign_function(groups):
    groups[1].body[0].first = nnx.static(jnp.sin)


def wrap_in_lora(groups):
    block = groups[0].body[2]
    initializer = nnx.initializers.ones
    block.first = nnx.LoRA(
        4, 2, 4, base_module=block.first, b_initializer=initializer, rngs=nnx.Rngs(0)
    )


def append_and_delete(groups):
    groups[0].body[0].others.append(create_module(Affine, 1))
    del groups[1].body[1]


def assign_other_shape(groups):
    groups[0].body[1].others[0].kernel.set_value(jnp.ones((4, 1)))


def use_references_after_unstacking(groups):
    kernel = groups[0].body[1].first.kernel
    block = groups[1].body[2]
    groups[0].body[0].gain = 2.0
    kernel[...] *= -1
    block.gain = 0.1
    block.first.kernel[...] += 1


VALUE_EDITS = [
    *(assign_values, multiply_in_place, assign_through_two_references, assign_while_iterating),
    *(assign_variable_and_constant, assign_layer, assign_block, assign_slice, swap_blocks),
    *(restore_one_of_two_layers, write_back, update_state, run_optimizer),
    *(edit_block_after_assignment, edit_new_block_after_assignment),
    *(edit_group_after_assignment, edit_layer_after_restoring),
]
STRUCTURAL_EDITS = [
    *(assign_setting, assign_other_type, assign_function, wrap_in_lora, append_and_delete),
    *(assign_other_shape, use_references_after_unstacking),
]
run_compiled = jax.jit(lambda module: module(X))


@pytest.mark.parametrize("edit", VALUE_EDITS + STRUCTURAL_EDITS)
def test_an_edit_has_the_effect_that_it_has_on_lists(edit):
    stack, reference = create_stack_and_reference()
    before = reference(X)
    edit(stack)
    edit(reference)
    expected = reference(X)
    assert np.abs(expected - before).max() > 1e-3
    assert_close(run_compiled(stack), expected, 1e-5)
    assert isinstance(stack.blocks, nnx.List) == (edit in STRUCTURAL_EDITS)


def test_reading_and_copying_a_block_leave_the_stack_unchanged():
    stack, reference = create_stack_and_reference()
    group = stack[1]
    assert_close(jax.jit(lambda x: group.body[2](x))(X), reference[1].body[2](X), 1e-5)
    assert_close(run_compiled(group), reference[1](X), 1e-5)
    for make_copy in (nnx.clone, copy.deepcopy):
        block = make_copy(group.body[0])
        block.first.kernel[...] *= 0
        block.gain = 0
        assert_close(block(X), X + block.offset, 1e-6)
    assert_close(run_compiled(stack), reference(X), 1e-5)


def test_edits_to_the_stacked_arrays_raise_with_a_hint():
    stack, _ = create_stack_and_reference()
    with pytest.raises(jaxsr.UserError, match="Index the outer one first"):
        stack.blocks.body[1]
    stack = Stack(Block, 3, rngs=nnx.Rngs(0))
    stack.blocks.first = create_module(Affine, 1)
    with pytest.raises(jaxsr.UserError, match=r"first.kernel.*for block in stack"):
        stack(X)


def test_setting_the_depth_of_an_unstacked_stack_raises():
    stack, _ = create_stack_and_reference()
    stack.unstack()
    with pytest.raises(jaxsr.UserError, match="Cannot set depth=1"):
        stack.depth = 1
    del stack[1:]
    assert stack.depth == 1


def test_an_rcan_ablation_takes_effect_and_is_saved(tmp_path, rng):
    model = build_random_model("RCAN", scale=2, channels=4, groups=2, blocks=2)
    lr = rng.random((1, 5, 7, 3), np.float32)
    outputs = [model(lr)]
    model.body[0].body[1].conv1.kernel[...] = jnp.zeros((3, 3, 4, 4))
    outputs.append(model(lr))
    model.body[0].body[1].attention = build_randomized(lambda rngs: ChannelAttention(4, rngs=rngs))
    outputs.append(model(lr))
    model.body[0].body[1] = build_randomized(lambda rngs: RCAB(4, rngs=rngs), seed=1)
    outputs.append(model(lr))
    jaxsr.save(model, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(jaxsr.load(tmp_path / "model.safetensors")(lr), outputs[-1])
    model.body[1].body[0].attention = lambda x: x
    outputs.append(model(lr))
    assert np.abs(np.diff(outputs, axis=0)).max((1, 2, 3, 4)).min() > 1e-5


def test_an_unstacked_network_computes_the_same_and_takes_any_block(tmp_path, rng):
    def create_edited_model():
        model = build_random_model("EDSR", scale=2, channels=4, blocks=2)
        model.body[1] = build_randomized(lambda rngs: Conv(4, 4, 5, rngs=rngs))
        return model

    lr = rng.random((1, 5, 7, 3), np.float32)
    model = create_edited_model()
    assert model.receptive_radius == build_random_model("EDSR", scale=2, blocks=2).receptive_radius
    with warnings.catch_warnings(action="ignore"):
        jaxsr.save(model, tmp_path / "model.safetensors")
    with pytest.raises(jaxsr.UserError, match="edited EDSR"):
        jaxsr.load(tmp_path / "model.safetensors")
    empty = jax.tree.map(jnp.zeros_like, model)
    loaded = jaxsr.load(tmp_path / "model.safetensors", model=empty)
    np.testing.assert_array_equal(loaded(lr), model(lr))

    stack, reference = create_stack_and_reference()
    jaxsr.layers.unstack(stack)
    stack.set_attributes(remat=True)
    assert type(stack[1].body[2]) is Block
    assert_close(run_compiled(stack), reference(X), 1e-5)


def test_an_edit_to_a_folded_tail_takes_effect():
    tail = build_randomized(lambda rngs: jaxsr.layers.Tail(4, 3, 2, rngs=rngs))
    tail.activations[0] = jaxsr.layers.ReLU()
    assert_close(tail(X), tail.output(np.maximum(tail.stages[0](X), 0)), 1e-5)


def test_a_block_updates_its_own_statistics():
    stack = build_randomized(
        lambda rngs: Stack(lambda rngs: nnx.BatchNorm(4, rngs=rngs), 2, rngs=rngs)
    )
    expected = np.array(stack.blocks.mean[...])
    expected[1] = 0.99 * expected[1] + 0.01 * X.mean((0, 1, 2))
    stack[1](X)
    assert_close(stack.blocks.mean[...], expected, 1e-6)


class CenteredBlock(ResidualBlock):
    def __call__(self, x):
        return super().__call__(x - x.mean((1, 2), keepdims=True))


def test_a_subclass_that_changes_the_computation_inherits_no_radius(rng):
    model = build_random_model("ResidualNet", scale=1, channels=4, blocks=1, block=CenteredBlock)
    assert model.receptive_radius is None

    class WideBlock(ResidualBlock):
        def __init__(self, rngs):
            super().__init__(4, rngs=rngs)
            self.conv1 = Conv(4, 4, 5, rngs=rngs)

    class DeclaredBlock(CenteredBlock):
        receptive_radius = 7

    class CenteredEDSR(jaxsr.models.EDSR):
        def forward(self, lr):
            return super().forward(lr - lr.mean())

    class Pixelwise(nnx.Module):
        receptive_radius = 0

        def __call__(self, x):
            return x

    class Pooling(Pixelwise):
        def __call__(self, x):
            return x - x.mean()

    def get_radius(**options):
        return build_randomized(
            lambda rngs: ResidualBlock(4, **options, rngs=rngs)
        ).receptive_radius

    assert build_randomized(WideBlock).receptive_radius == 3
    assert build_randomized(lambda rngs: DeclaredBlock(4, rngs=rngs)).receptive_radius == 7
    assert (
        build_randomized(lambda rngs: CenteredEDSR(channels=4, rngs=rngs)).receptive_radius is None
    )
    assert get_radius(attention=Pixelwise) == 2
    assert get_radius(attention=Pooling) is None
