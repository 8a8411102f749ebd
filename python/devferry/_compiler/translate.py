"""The compiler's entry point."""

from __future__ import annotations

from devferry._errors import CompileError

from . import signatures
from .definition import Definition
from .emitter import emit
from .frontend import lower
from .passes import analysis
from .types import Scalar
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
    parameters = []
    for position, (type_, mode) in enumerate(zip(parsed.parameters, parsed.modes, strict=True)):
        if isinstance(type_, Scalar):
            parameters.append(str(type_))
        elif position not in written:
            parameters.append(f"const {type_}")
        elif mode == "read":
            raise CompileError(f"{place}: it writes to argument {position + 1}, which is const")
        else:
            parameters.append(f"out {type_}" if mode == "write" else str(type_))
    return source, kernel.name, f"void({', '.join(parameters)})"
