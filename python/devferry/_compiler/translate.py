"""The compiler's entry point."""

from __future__ import annotations

import functools

from devferry._errors import CompileError

from . import signatures
from .definition import Definition
from .emitter import emit
from .frontend import lower
from .passes import analysis
from .types import Scalar, Type
from .values import Refusal


def translate(definition: Definition, signature: str, *, boundscheck: bool) -> tuple[str, str, str]:
    """Returns the portable C, its entry point, and `signature` with each array's access mode."""
    parsed = signatures.parse(signature)
    if parsed.result not in ("void", None):
        raise TypeError(
            f"the kernel {definition.name} cannot have the signature {signature!r}: a kernel "
            "returns void. Use `jit(device=True)` or `vectorize` for a function with a result."
        )
    place = f"{definition.filename}:{definition.line}: in {definition.name}"
    try:
        kernel = lower.lower_kernel(definition, parsed.parameters)
        source = emit.emit(kernel, boundscheck=boundscheck)
    except (Refusal, SyntaxError) as error:
        raise CompileError(f"{place}: {error}") from None
    except RecursionError:
        raise CompileError(f"{place}: an expression or call is nested too deeply") from None

    written = analysis.written_parameters(kernel)
    overlap_rules = analysis.overlap_rules(kernel)
    modes = enumerate(parsed.modes)

    def with_mode(type_: Type, argument: int) -> str:
        position, mode = next(modes)
        if isinstance(type_, Scalar):
            return str(type_)
        text = f"{overlap_rules[position]} {type_}" if position in overlap_rules else str(type_)
        if position not in written:
            return f"const {text}"
        if mode == "read":
            raise CompileError(f"{place}: it writes to argument {argument}, which is const")
        return f"out {text}" if mode == "write" else text

    parameters = [
        signatures.spell(signatures.map_types(tree, functools.partial(with_mode, argument=number)))
        for number, tree in enumerate(parsed.parameters, 1)
    ]
    return source, kernel.name, f"void({', '.join(parameters)})"
