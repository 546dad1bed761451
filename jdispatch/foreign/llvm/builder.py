"""Reads and writes ctypes structs by field name in LLVM IR. Addresses are plain 64-bit integers."""

import ctypes
from typing import Any

from llvmlite import ir

from jdispatch.foreign import xla_abi

WORD = ir.IntType(64)


class Builder(ir.IRBuilder):
    """Builds the body of one function whose arguments and result are words by default."""

    def __init__(
        self, module: ir.Module, name: str, parameters: list[ir.Type], result: ir.Type = WORD
    ) -> None:
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        super().__init__(function.append_basic_block())

    def at(self, address: Any, kind: ir.Type = WORD, index: Any = 0) -> Any:
        """A pointer to an item of the array at `address`."""
        return self.gep(self.inttoptr(address, kind.as_pointer()), [word(index)])

    def item(self, address: Any, index: Any = 0) -> Any:
        return self.load(self.at(address, WORD, index))

    def field(self, struct: Any, address: Any, path: str, kind: ir.Type = WORD) -> Any:
        return self.at(self.add(address, word(xla_abi.offset(struct, path))), kind)

    def get(self, struct: Any, address: Any, path: str, kind: ir.Type = WORD) -> Any:
        return self.load(self.field(struct, address, path, kind))

    def fill(self, struct: Any, address: Any, **fields: Any) -> None:
        for name, value in fields.items():
            self.store(word(value), self.field(struct, address, name))

    def local(self, size: int = 8) -> Any:
        """The address of `size` bytes on the stack."""
        with self.goto_entry_block():
            self.position_at_start(self.block)
            memory = self.alloca(WORD, -(-size // 8))
        return self.ptrtoint(memory, WORD)

    def test(self, left: Any, relation: str, right: Any = 0) -> Any:
        return self.icmp_signed(relation, word(left), word(right))

    def buffer(self, frame: Any, is_result: bool, index: Any) -> Any:
        """The address of the `xla_abi.Buffer` of an operand or a result."""
        path = "rets.rets" if is_result else "args.args"
        return self.item(self.get(xla_abi.CallFrame, frame, path), index)

    def data(self, frame: Any, is_result: bool, index: Any) -> Any:
        """The address of the elements of an operand or a result."""
        return self.get(xla_abi.Buffer, self.buffer(frame, is_result, index), "data")

    def call_address(self, address: Any, *arguments: Any) -> Any:
        """Calls a C function of integers and pointers."""
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        return self.call(self.inttoptr(address, kind.as_pointer()), [word(a) for a in arguments])

    def call_symbol(self, name: str, *arguments: Any) -> Any:
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.call(function, [word(a) for a in arguments])

    def call_xla(self, frame: Any, name: str, **fields: Any) -> Any:
        """Calls the function `XLA_FFI_<name>` and returns its error, if it has one."""
        struct = getattr(xla_abi, f"{name}_Args")
        arguments = self.local(ctypes.sizeof(struct))
        self.fill(struct, arguments, struct_size=ctypes.sizeof(struct), extension_start=0, **fields)
        api = self.get(xla_abi.CallFrame, frame, "api")
        return self.call_address(self.get(xla_abi.Api, api, f"XLA_FFI_{name}"), arguments)


def begin_handler(module: ir.Module) -> Builder:
    """Starts `handler(frame)`, up to where XLA's query for its version has been answered.

    The handler returns an error, or zero.
    """
    b = Builder(module, "handler", [WORD])
    [frame] = b.function.args
    extension = b.get(xla_abi.CallFrame, frame, "extension_start")
    with b.if_then(b.test(extension, "!="), likely=False):
        kind = b.zext(b.get(xla_abi.Extension, extension, "type", ir.IntType(32)), WORD)
        with b.if_then(b.test(kind, "==", xla_abi.METADATA_EXTENSION)):
            b.call_symbol("jdispatch_answer_metadata_query", frame)
            b.ret(word(0))
    return b


def word(value: Any) -> Any:
    return WORD(value) if isinstance(value, int) else value
