"""Removes the operations that repeat another, change nothing, or are never read."""

from collections.abc import Hashable

from jdispatch.compiler.graph import Along, Block, Op, Value, needed


def simplify(block: Block, same: dict[Value, Value] | None = None) -> Block:
    """`same` maps the results of removed operations to what stands for them."""
    same = {} if same is None else same
    seen: dict[Hashable, list[Value]] = {}
    ops = []
    for source in block.ops:
        operands = [same.get(value, value) for value in source.operands]
        blocks = [simplify(inner, same) for inner in source.blocks]
        op = Op(source.name, operands, source.results, source.attributes, blocks)
        found = operands if _changes_nothing(op) else seen.setdefault(_key(op), op.results)
        if found is op.results:
            ops.append(op)
        else:
            same.update(zip(op.results, found))
    results = [same.get(value, value) for value in block.results]
    return Block(block.parameters, needed(ops, results), results)


def _changes_nothing(op: Op) -> bool:
    if (
        op.name == "view"
        and op.result.shape == op.operands[0].shape
        and not op.attributes.get("is_deferred")
    ):
        pairs = enumerate(zip(op.attributes["axes"], op.result.shape))
        return all(along == Along(axis) or size == 1 for axis, (along, size) in pairs)
    return op.name == "convert" and op.result.dtype == op.operands[0].dtype


def _key(op: Op) -> Hashable:
    # One array of zeros in two roles would tie their axes together.
    is_filled = op.name == "iota" or (op.name == "view" and not op.operands[0].shape)
    if is_filled or op.name == "empty" or (op.blocks and not op.attributes.get("is_sum")):
        return op
    return op.name, *op.operands, op.result.shape, op.result.dtype, repr(op.attributes)
