"""Bitonic sorting networks over integers that are held in registers.

Comparing two registers takes one instruction for each, and comparing lanes of one register takes
four. So elements only ever meet across registers. An element's index has some bits that pick its
lane and some that pick its register, and a bit that a step needs is first traded out of the lanes.
"""

from collections.abc import Iterator

from jdispatch.foreign.llvm import cpu
from jdispatch.foreign.llvm.math.values import where
from jdispatch.simd.native.access import Place
from jdispatch.simd.native.base import compare, numpy_dtype, shuffled


class Network:
    """Emits the steps that order `size` elements at `place`."""

    def __init__(self, place: Place, size: int) -> None:
        dtype = numpy_dtype(place.kind)
        self._place, self._kind, self._size = place, dtype.kind, size
        self._width = min(cpu.vector_bytes() // dtype.itemsize, size // 2)
        self._bits = range(size.bit_length() - 1)
        self._lanes = list(range(self._width.bit_length() - 1))
        """The bit of the index that each bit of a lane's number stands for."""
        self._near = min(len(self._lanes), 2 if dtype.itemsize == 4 else 1)
        """How many of those pick among neighbours that one instruction can interleave."""
        self._registers = {
            at: place.moved(place.position.like(at)).load(self._width)
            for at in range(0, size, self._width)
        }
        """By the index of the element in their first lane."""

    def sort(self) -> None:
        # The order of the input means nothing, so the lanes can stand for the bits needed last.
        count = len(self._registers)
        self._registers = dict(enumerate(self._registers.values()))
        self._lanes = list(self._bits[count.bit_length() - 1 :])
        for low, high in _odd_even_sort(count):
            self._order(low, high)
        self._run([(bit, bit == top) for top in self._lanes for bit in range(top, -1, -1)])

    def merge(self) -> None:
        self._run([(bit, False) for bit in reversed(self._bits)])

    def _run(self, steps: list[tuple[int, bool]]) -> None:
        """In a step, those meet whose indices differ in one bit, or if mirrored in all up to it."""
        for done, (bit, is_mirrored) in enumerate(steps):
            self._free(bit, [later for later, _ in steps[done:]])
            differing = (2 << bit) - 1 if is_mirrored else 1 << bit
            turn = sum(1 << i for i, each in enumerate(self._lanes) if differing >> each & 1)
            for low in [at for at in self._registers if not at >> bit & 1]:
                high = low ^ differing & ~self._index(self._width - 1)
                # The lanes stay turned, which the rest of a bitonic merge does not notice.
                other = self._registers[high]
                self._registers[high] = shuffled(other, other, (i ^ turn for i in self._numbers))
                self._order(low, high)
        self._store()

    def _store(self) -> None:
        natural = list(range(len(self._lanes)))
        for bit in (*natural[: self._near][::-1], *natural[self._near :]):
            if self._lanes[bit if bit >= self._near else 0] != bit and len(self._registers) > 2:
                self._free(bit, natural)
                self._trade(max(bit, self._near - 1), bit)
        self._arrange(natural)
        for at, register in self._registers.items():
            self._place.moved(self._place.position.like(at)).store(register)

    @property
    def _numbers(self) -> range:
        return range(self._width)

    def _index(self, lane: int) -> int:
        """What a lane adds to the index of its register's first element."""
        return sum((lane >> i & 1) << bit for i, bit in enumerate(self._lanes))

    def _order(self, low: int, high: int) -> None:
        a, b = self._registers[low], self._registers[high]
        swaps = compare(self._kind, ">", a, b)
        self._registers[low], self._registers[high] = where(swaps, b, a), where(swaps, a, b)

    def _free(self, bit: int, needed: list[int]) -> None:
        """Takes `bit` out of the lanes, for the bit that comes last in `needed`, or not at all."""
        if bit in self._lanes:
            others = [each for each in self._bits if each not in self._lanes]
            last = max(others, key=lambda each: [*needed, each].index(each))
            self._trade(self._lanes.index(bit), last)

    def _trade(self, position: int, bit: int) -> None:
        """Puts `bit` in the lanes for the one at `position`, with one instruction a register."""
        lanes = self._lanes.copy()
        del lanes[position]
        lanes.insert(position if position >= self._near else self._near - 1 - position, bit)
        self._arrange(lanes)

    def _arrange(self, lanes: list[int]) -> None:
        old, in_lanes = self._registers, self._index(self._width - 1)
        lane_at = {self._index(lane): lane for lane in self._numbers}
        self._lanes, self._registers = lanes, {}
        offsets = [self._index(lane) for lane in self._numbers]
        for at in (at for at in range(self._size) if not at & offsets[-1]):
            indices = [at + offset for offset in offsets]
            first, last = (index & ~in_lanes for index in (indices[0], indices[-1]))
            picks = (
                lane_at[i & in_lanes] + self._width * (i & ~in_lanes != first) for i in indices
            )
            self._registers[at] = shuffled(old[first], old[last], picks)


def _odd_even_sort(count: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's network, which has fewer than the bitonic one."""
    for run in (1 << level for level in range(count.bit_length() - 1)):
        for gap in (run >> level for level in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, start + gap):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
