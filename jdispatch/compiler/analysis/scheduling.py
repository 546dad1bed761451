"""Decides, for one block, the order of its operations and which of its arrays are never stored."""

from collections.abc import Iterator, Sequence

from jdispatch.compiler.graph import UPDATES, Block, Op, Value


def ordered(block: Block) -> list[Op]:
    """Updates wait until they are needed, so that reads of the old array come before them."""
    waiting: dict[Value, Op] = {}
    order: list[Op] = []

    def release(values: Sequence[Value]) -> None:
        pending = [(waiting.pop(value), False) for value in reversed(values) if value in waiting]
        while pending:
            op, is_ready = pending.pop()
            if is_ready:
                order.append(op)
            else:
                pending.append((op, True))
                pending += [(waiting.pop(x), False) for x in op.uses if x in waiting]

    position = {op: index for index, op in enumerate(block.ops)}
    last_read = {value: index for index, op in enumerate(block.ops) for value in op.uses}
    for op in block.ops:
        if op.name in UPDATES and last_read[op.operands[0]] > position[op]:
            waiting[op.result] = op
        else:
            release([value for value in dict.fromkeys(op.uses) if value in waiting])
            order.append(op)
    return order + list(waiting.values())


def fused(block: Block, ops: Sequence[Op]) -> set[Value]:
    """The values that one loop alone reads, each element once, so that it can compute them."""
    readers: dict[Value, set[object]] = {}
    for place, value in enumerate(block.results):
        readers.setdefault(value, set()).add(place)
    found = set()
    for op in reversed(ops):
        loop: object = op
        own = readers.get(op.result, set())
        if len(op.results) == len(own) == 1 and None not in own:
            found.add(op.result)
            loop = next(iter(own)) if op.is_elementwise else op
        for value, is_read_once in _reads(op):
            readers.setdefault(value, set()).add(loop if is_read_once else None)
    return found


def _reads(op: Op) -> Iterator[tuple[Value, bool]]:
    for place, value in enumerate(op.uses):
        if op.is_elementwise or op.name in ("assemble", "reshape"):
            yield value, True
        elif op.name == "view":
            yield value, op.result.size <= value.size
        else:
            inputs = {"reduce": range(len(op.results)), "dynamic_update_slice": (0, 1)}
            yield (
                value,
                place in inputs.get(op.name, ())
                or (op.name == "while" and place < len(op.operands)),
            )


def origins(block: Block) -> list[Value]:
    """For each result, the array that the block's updates turn into it. That may be itself."""
    found: dict[Value, Value] = {}
    for op in block.ops:
        sources: Sequence[Value | None] = ()
        if op.name in UPDATES:
            sources = op.operands[:1]
        elif op.name == "while":
            body = op.blocks[1]
            triples = zip(op.operands, body.parameters, origins(body))
            sources = [start if own is origin else None for start, own, origin in triples]
        elif op.name == "case":
            options = zip(*map(origins, op.blocks))
            sources = [next((x for x in some if x in op.captured), None) for some in options]
        found.update(
            (x, found.get(source, source)) for x, source in zip(op.results, sources) if source
        )
    return [found.get(value, value) for value in block.results]
