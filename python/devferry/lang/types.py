"""Numba's type objects. They make signatures, as in `void(int32[:])`, and are dtypes and casts."""

from devferry._compiler import type_objects as _objects

__all__ = [
    "Array",
    "Tuple",
    "UniTuple",
    "b1",
    "bfloat16",
    "bool_",
    "boolean",
    "byte",
    "c8",
    "c16",
    "complex64",
    "complex128",
    "double",
    "f2",
    "f4",
    "f8",
    "float16",
    "float32",
    "float64",
    "from_dtype",
    "i1",
    "i2",
    "i4",
    "i8",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_",
    "intc",
    "intp",
    "none",
    "u1",
    "u2",
    "u4",
    "u8",
    "uint",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uintc",
    "uintp",
    "void",
]

boolean = bool_ = b1 = _objects.ElementType("bool")
int8 = i1 = _objects.ElementType("int8")
int16 = i2 = _objects.ElementType("int16")
int32 = intc = i4 = _objects.ElementType("int32")
int64 = intp = int_ = i8 = _objects.ElementType("int64")
uint8 = byte = u1 = _objects.ElementType("uint8")
uint16 = u2 = _objects.ElementType("uint16")
uint32 = uintc = u4 = _objects.ElementType("uint32")
uint64 = uintp = uint = u8 = _objects.ElementType("uint64")
float16 = f2 = _objects.ElementType("float16")
bfloat16 = _objects.ElementType("bfloat16")
float32 = f4 = _objects.ElementType("float32")
float64 = double = f8 = _objects.ElementType("float64")
complex64 = c8 = _objects.ElementType("complex64")
complex128 = c16 = _objects.ElementType("complex128")
void = none = _objects.Type("none")

Array = _objects.array
Tuple = _objects.tuple_of
UniTuple = _objects.uniform_tuple
from_dtype = _objects.from_dtype
