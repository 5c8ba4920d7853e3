"""Build the text of one LLVM function. Python arithmetic on a `Register` emits instructions.

llvmlite's own builder has no bfloat type, and is ten times slower at producing the text that keys the kernel cache.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from flashmlp.backends.cpu.codegen.structs import WORD_BYTES

_FLOAT_BIT_COUNTS = {"bfloat": 16, "float": 32, "double": 64}
_MAX_FLOAT32 = 3.4028234e38

type StructField = ctypes.CField[Any, Any, Any]


class Type(NamedTuple):
    element: str
    lane_count: int = 0  # 0 for a scalar.

    def __str__(self) -> str:
        return f"<{self.lane_count} x {self.element}>" if self.lane_count else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BIT_COUNTS

    @property
    def element_bits(self) -> int:
        return _FLOAT_BIT_COUNTS.get(self.element) or (64 if self.element == "ptr" else int(self.element[1:]))

    @property
    def element_bytes(self) -> int:
        return self.element_bits // 8

    @property
    def scalar_type(self) -> Type:
        return Type(self.element)

    @property
    def integer_type(self) -> Type:
        """The integer type of the same size."""
        return self.with_element(f"i{self.element_bits}")

    @property
    def intrinsic_suffix(self) -> str:
        vector_prefix = f"v{self.lane_count}" if self.lane_count else ""
        return f"{vector_prefix}{'f' if self.is_float else 'i'}{self.element_bits}"

    def with_element(self, element: str) -> Type:
        return Type(element, self.lane_count)


I1, I32, I64, F32, F64, POINTER, VOID = map(Type, ("i1", "i32", "i64", "float", "double", "ptr", "void"))
_FIELD_TYPES: dict[object, Type] = {ctypes.c_int64: I64, ctypes.c_void_p: POINTER}


def _define_arithmetic(
    integer_opcode: str, float_opcode: str = "", *, is_reflected: bool = False
) -> Callable[[Register, RegisterLike], Register]:
    def emit_arithmetic(self: Register, other: RegisterLike) -> Register:
        if self.type == POINTER:
            return self.builder.emit(POINTER, f"getelementptr i8, {self}, {self.builder.to_register(other, I64)}")
        left, right = (self.coerce(other), self) if is_reflected else (self, self.coerce(other))
        opcode = f"{float_opcode} contract" if self.type.is_float else integer_opcode
        return self.builder.emit(self.type, f"{opcode} {left}, {right.text}")

    return emit_arithmetic


def _define_comparison(integer_predicate: str, float_predicate: str) -> Callable[[Register, RegisterLike], Register]:
    def emit_comparison(self: Register, other: RegisterLike) -> Register:
        opcode = f"fcmp {float_predicate}" if self.type.is_float else f"icmp {integer_predicate}"
        return self.builder.emit(self.type.with_element("i1"), f"{opcode} {self}, {self.coerce(other).text}")

    return emit_comparison


@dataclass(frozen=True, eq=False)
class Register:
    """A typed SSA value or constant. Pointer arithmetic is in bytes."""

    builder: FunctionBuilder
    type: Type
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __sub__ = _define_arithmetic("sub", "fsub")
    __rsub__ = _define_arithmetic("sub", "fsub", is_reflected=True)
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __truediv__ = _define_arithmetic("", "fdiv")
    __rtruediv__ = _define_arithmetic("", "fdiv", is_reflected=True)
    __floordiv__ = _define_arithmetic("udiv")
    __and__ = _define_arithmetic("and")
    __or__ = _define_arithmetic("or")
    __xor__ = _define_arithmetic("xor")
    __lshift__ = _define_arithmetic("shl")
    __rshift__ = _define_arithmetic("lshr")
    __lt__ = _define_comparison("slt", "olt")
    __le__ = _define_comparison("sle", "ole")
    __gt__ = _define_comparison("sgt", "ogt")
    __ge__ = _define_comparison("sge", "oge")
    equals = _define_comparison("eq", "oeq")
    not_equals = _define_comparison("ne", "une")

    def __neg__(self) -> Register:
        return self.builder.emit(self.type, f"fneg {self}")

    def __abs__(self) -> Register:
        return self.call_intrinsic("fabs")

    def coerce(self, other: RegisterLike) -> Register:
        """Return `other` as a register of this type."""
        return self.builder.to_register(other, self.type)

    def call_intrinsic(self, name: str, *operands: RegisterLike) -> Register:
        function_name = f"llvm.{name}.{self.type.intrinsic_suffix}"
        return self.builder.call(self.type, function_name, self, *map(self.coerce, operands))

    def multiply_add(self, factor: RegisterLike, addend: RegisterLike) -> Register:
        return self.call_intrinsic("fmuladd", factor, addend)

    def select(self, if_true: Register, if_false: RegisterLike) -> Register:
        return self.builder.emit(if_true.type, f"select {self}, {if_true}, {if_true.coerce(if_false)}")

    def clamp_min(self, minimum: RegisterLike) -> Register:
        """Propagates NaN, as does `clamp_max`."""
        return (self < minimum).select(self.coerce(minimum), self)

    def clamp_max(self, maximum: RegisterLike) -> Register:
        return (self > maximum).select(self.coerce(maximum), self)

    def cast(self, element: str) -> Register:
        source, target = self.type, self.type.with_element(element)
        if source == target:
            return self
        if source.is_float != target.is_float:
            opcode = "fptosi" if source.is_float else "sitofp"
        elif target.element_bits > source.element_bits:
            opcode = "fpext" if source.is_float else "sext"
        else:
            opcode = "fptrunc" if source.is_float else "trunc"
        return self.builder.emit(target, f"{opcode} {self} to {target}")

    def bitcast(self, target: Type) -> Register:
        return self.builder.emit(target, f"bitcast {self} to {target}")

    def to_bitmask(self) -> Register:
        """Pack a vector of i1 into an i64, with lane 0 in bit 0."""
        return self.builder.emit(I64, f"zext {self.bitcast(Type(f'i{self.type.lane_count}'))} to i64")

    def count_trailing_zeros(self) -> Register:
        """Undefined for 0."""
        is_zero_poison = self.builder.to_register(1, I1)
        return self.builder.call(self.type, f"llvm.cttz.{self.type.intrinsic_suffix}", self, is_zero_poison)

    def shuffle(self, other: Register, lane_indices: Iterable[int]) -> Register:
        mask = self.builder.create_integer_vector(I32, lane_indices)
        return self.builder.emit(mask.type.with_element(self.type.element), f"shufflevector {self}, {other}, {mask}")

    def extract_first_lane(self) -> Register:
        return self.builder.emit(self.type.scalar_type, f"extractelement {self}, i32 0")

    def load(self, value_type: Type, mask: Register | None = None) -> Register:
        """Lanes outside `mask` are not accessed, and are zero in the result."""
        if mask is None:
            return self.builder.emit(value_type, f"load {value_type}, {self}, align {value_type.element_bytes}")
        function_name = f"llvm.masked.load.{value_type.intrinsic_suffix}.p0"
        return self.builder.call(value_type, function_name, self, mask, self.builder.to_register(0, value_type))

    def store(self, value: Register, mask: Register | None = None) -> None:
        if mask is None:
            self.builder.emit(VOID, f"store {value}, {self}, align {value.type.element_bytes}")
        else:
            self.builder.call(VOID, f"llvm.masked.store.{value.type.intrinsic_suffix}.p0", value, self, mask)

    def get_field_address(self, field: StructField) -> Register:
        return self + field.offset

    def load_field(self, field: StructField) -> Register:
        return self.get_field_address(field).load(_FIELD_TYPES[field.type])

    def store_field(self, field: StructField, value: RegisterLike) -> None:
        self.get_field_address(field).store(self.builder.to_register(value, _FIELD_TYPES[field.type]))

    def prefetch(self, *, cache_level: int) -> None:
        flags = 0, 4 - cache_level, 1  # A read, its locality, and the data cache.
        self.builder.call(VOID, "llvm.prefetch.p0", self, *(self.builder.to_register(flag, I32) for flag in flags))

    def update_atomic(self, operation: str, value: RegisterLike) -> Register:
        """Return the word's previous value."""
        return self.builder.emit(I64, f"atomicrmw {operation} {self}, {self.builder.to_register(value, I64)} acq_rel")

    def compare_exchange(self, expected: RegisterLike, desired: RegisterLike) -> Register:
        """Return whether the exchange succeeded."""
        expected = self.builder.to_register(expected, I64)
        result = self.builder.emit(I64, f"cmpxchg {self}, {expected}, {expected.coerce(desired)} acq_rel acquire")
        return self.builder.emit(I1, f"extractvalue {{{expected.type}, i1}} {result.text}, 1")

    def load_atomic(self, value_type: Type = I64) -> Register:
        return self.builder.emit(value_type, f"load atomic {value_type}, {self} acquire, align {WORD_BYTES}")


type RegisterLike = Register | float


@dataclass(frozen=True)
class Variable:
    """A stack slot, which the compiler promotes to a register."""

    address: Register
    type: Type

    def get(self) -> Register:
        return self.address.load(self.type)

    def set(self, value: RegisterLike) -> None:
        self.address.store(self.address.builder.to_register(value, self.type))


class FunctionBuilder:
    """Builds `void function(ptr argument_block, ptr context)`.

    The argument block has one word for each entry of `arguments`, in order of first use.
    """

    def __init__(self, calling_convention: str = "ccc", attributes: str = "") -> None:
        self._calling_convention, self._attributes = calling_convention, attributes
        self.arguments: dict[str, Register] = {}
        self.argument_block, self.context = Register(self, POINTER, "%arguments"), Register(self, POINTER, "%context")
        self._entry_lines: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._name_count = 0

    def format_ir(self, name: str) -> str:
        signature = f"{self._calling_convention} void @{name}({self.argument_block}, {self.context})"
        header = f"define {signature} nounwind {self._attributes}{{"
        return "\n".join([*self._declarations, header, *self._entry_lines, *self._lines, "ret void", "}"])

    def _create_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def emit(self, result_type: Type, instruction: str) -> Register:
        result = Register(self, result_type, f"%{self._create_name()}")
        self._lines.append(instruction if result_type == VOID else f"{result.text} = {instruction}")
        return result

    @contextmanager
    def goto_entry_block(self) -> Iterator[None]:
        lines, self._lines = self._lines, self._entry_lines
        yield
        self._lines = lines

    def get_argument(self, name: str, value_type: Type = I64) -> Register:
        if name not in self.arguments:
            with self.goto_entry_block():
                self.arguments[name] = (self.argument_block + WORD_BYTES * len(self.arguments)).load(value_type)
        return self.arguments[name]

    def get_pointer_argument(self, name: str) -> Register:
        return self.get_argument(name, POINTER)

    def get_payload_address(self) -> Register:
        """Return the address after the named arguments. No new argument may be used afterwards."""
        return self.argument_block + WORD_BYTES * len(self.arguments)

    def to_register(self, value: RegisterLike, value_type: Type) -> Register:
        """Turn a number into a constant, and broadcast a scalar if `value_type` is a vector."""
        if isinstance(value, Register):
            if value.type.lane_count or not value_type.lane_count:
                return value
            vector = self.emit(value_type, f"insertelement {value_type} poison, {value}, i32 0")
            return vector.shuffle(vector, [0] * value_type.lane_count)
        if value_type.is_float:
            if value_type.element == "float":
                value = struct.unpack("f", struct.pack("f", max(min(value, _MAX_FLOAT32), -_MAX_FLOAT32)))[0]
            text = f"0x{struct.pack('>d', value).hex()}"
        else:
            sign_bit = 1 << value_type.element_bits - 1
            text = "null" if value_type == POINTER else str((int(value) + sign_bit) % (2 * sign_bit) - sign_bit)
        return Register(self, value_type, f"splat ({value_type.element} {text})" if value_type.lane_count else text)

    def create_integer_vector(self, element_type: Type, values: Iterable[int]) -> Register:
        elements = [f"{element_type.element} {value}" for value in values]
        return Register(self, Type(element_type.element, len(elements)), f"<{', '.join(elements)}>")

    def call(self, result_type: Type, function: str | Register, *arguments: Register) -> Register:
        """`function` is the name of an intrinsic, or a function pointer."""
        if isinstance(function, str):
            parameter_types = ", ".join(str(argument.type) for argument in arguments)
            self._declarations[f"declare {result_type} @{function}({parameter_types})"] = None
            callee = f"{result_type} @{function}"
        else:
            callee = f"{self._calling_convention} {result_type} {function.text}"
        return self.emit(result_type, f"call {callee}({', '.join(map(str, arguments))})")

    def allocate_stack(self, byte_count: int) -> Register:
        with self.goto_entry_block():
            return self.emit(POINTER, f"alloca [{byte_count} x i8], align 64")

    def create_variable(self, initial_value: RegisterLike, value_type: Type = I64) -> Variable:
        """`value_type` applies if `initial_value` is a number."""
        if not isinstance(initial_value, Register):
            initial_value = self.to_register(initial_value, value_type)
        with self.goto_entry_block():
            variable = Variable(self.emit(POINTER, f"alloca {initial_value.type}"), initial_value.type)
        variable.set(initial_value)
        return variable

    def _emit_branch(self, condition: Register, true_label: str, false_label: str, next_label: str) -> None:
        self._lines += [f"br {condition}, label %{true_label}, label %{false_label}", f"{next_label}:"]

    @contextmanager
    def if_then(self, condition: Register) -> Iterator[None]:
        body_label, end_label = self._create_name(), self._create_name()
        self._emit_branch(condition, body_label, end_label, body_label)
        yield
        self._lines += [f"br label %{end_label}", f"{end_label}:"]

    @contextmanager
    def while_loop(self, emit_condition: Callable[[], Register]) -> Iterator[None]:
        body_label, end_label = self._create_name(), self._create_name()
        self._emit_branch(emit_condition(), body_label, end_label, body_label)
        yield
        self._emit_branch(emit_condition(), body_label, end_label, end_label)

    @contextmanager
    def for_range(self, stop: RegisterLike, step: RegisterLike = 1, start: RegisterLike = 0) -> Iterator[Register]:
        index = self.create_variable(start)
        with self.while_loop(lambda: index.get() < stop):
            yield index.get()
            index.set(index.get() + step)
