"""Give numba-cuda's tests devferry's names in place of Numba's. Used by `numba_suite.py`.

Only names are mapped: arguments, options and signatures pass through untouched. The mapping applies
to the imports of the test modules alone. Numba itself is unchanged, so its types and internals are
the real ones.
"""

import ast
import builtins
import functools
import importlib
import importlib.util
import re
import sys
import unittest
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import numba
import numba.cuda

import devferry as dv

TESTS = re.compile(r"numba\.cuda\.tests\.(cudapy|cudadrv|doc_examples)\.")
PUBLIC_MODULES = {"bf16", "cg", "fp16", "libdevice", "random"}
ERROR_MODULES = {"numba.core.errors", "numba.cuda.core.errors", "numba.cuda.errors"}
MAKES_ARRAY = re.compile(r"to_device|\w+_array(_like|_interface)?")
CAPABILITY = (9, 0)
# What skip conditions ask about the GPU. These names exist only while a test module is imported.
HARDWARE = {
    "get_current_device": lambda: SimpleNamespace(compute_capability=CAPABILITY),
    "is_bfloat16_supported": lambda: True,
    "is_fp8_supported": lambda: True,
}

state = SimpleNamespace(importing=False, used_devferry=False)


class Undefined(Exception):
    """A test used a name whose definition, at the top of its module, had failed."""


class Placeholder:
    """The value of such a name."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def _fail(self, *arguments: object, **keywords: object) -> NoReturn:
        raise Undefined from self._error

    __call__ = __getitem__ = __iter__ = __bool__ = _fail

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._fail()


def placeholder(tests: list[str]) -> object:
    """Stand in for a failed definition. A class keeps its tests, so that the total is constant."""
    error = sys.exc_info()[1]
    assert error is not None
    value = Placeholder(error)
    if not tests:
        return value
    methods = dict.fromkeys(tests, lambda self: value())
    module = sys._getframe(1).f_globals["__name__"]
    return type("Undefined", (unittest.TestCase,), {**methods, "__module__": module})


def guarded(statement: ast.stmt) -> list[ast.stmt]:
    """Make a top-level statement that fails cost only the tests that use what it defines."""
    tests = []
    match statement:
        case ast.ImportFrom(module="__future__"):
            return [statement]
        case ast.ImportFrom(names=[_, _, *_]):
            parts = [
                ast.ImportFrom(statement.module, [n], statement.level) for n in statement.names
            ]
            return [each for part in parts for each in guarded(ast.copy_location(part, statement))]
        case ast.Import() | ast.ImportFrom():
            names = [each.asname or each.name.partition(".")[0] for each in statement.names]
        case ast.FunctionDef():
            names = [statement.name]
        case ast.ClassDef():
            names = [statement.name]
            tests = [n for s in statement.body if (n := getattr(s, "name", "")).startswith("test")]
        case ast.Assign():
            names = [each.id for each in statement.targets if isinstance(each, ast.Name)]
        case ast.If():
            statement.body = [each for part in statement.body for each in guarded(part)]
            statement.orelse = [each for part in statement.orelse for each in guarded(part)]
            names = []
        case _:
            names = []
    targets = "".join(f"{name} = " for name in names if name != "*")
    (guard,) = ast.parse(f"try: pass\nexcept: {targets}_placeholder({tests})").body
    assert isinstance(guard, ast.Try)
    guard.body = [statement]
    return [guard]


class TestLoader(SourceFileLoader):
    """Finds and loads the test modules, with `import_` as their `__import__`."""

    import_: Callable[..., Any]

    @classmethod
    def find_spec(cls, name: str, path: Any, target: object = None) -> Any:
        spec = TESTS.match(name) and importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        tree = ast.parse(self.get_data(self.path))
        tree.body = [each for statement in tree.body for each in guarded(statement)]
        vars(module)["__builtins__"] = vars(builtins) | {
            "__import__": TestLoader.import_,
            "_placeholder": placeholder,
        }
        with mock.patch.object(state, "importing", True):
            exec(compile(tree, self.path, "exec"), vars(module))


def facade(name: str, look_up: Callable[[str], Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module)["__getattr__"] = look_up
    return module


def noting_use(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        state.used_devferry = True
        return function(*arguments, **keywords)

    return call


def watch_launches() -> None:
    kernel = dv.jit("def kernel(): pass")
    ufunc = dv.vectorize("intp(intp)")("def same(x): return x")
    for kind in type(kernel[1, 1]), type(ufunc):
        kind.__call__ = noting_use(kind.__call__)


def resolve_skips() -> None:
    """Make the skip decorators decide as on a GPU that has the whole toolkit."""
    if not importlib.util.find_spec("filecheck"):  # Only tests of PTX and LLVM text use it.
        absent = SimpleNamespace(
            Matcher=None, Options=None, Parser=None, pattern_for_opts=None, FInput=None
        )
        for part in "", ".matcher", ".options", ".parser", ".finput":
            sys.modules[f"filecheck{part}"] = absent
    vars(importlib.import_module("numba.cuda.testing")).update(
        cc_X_or_above=lambda *needed: needed <= CAPABILITY,
        cudadevrt_missing=lambda: False,
        skip_if_curand_kernel_missing=lambda test: test,
        skip_if_nvjitlink_missing=lambda reason: lambda test: test,
        skip_without_nvdisasm=lambda reason: lambda test: test,
        skip_with_nvdisasm=unittest.skip,
        _is_nvjitlink_13_1_and_sm_120=lambda: False,
    )


def install(device: str, numba_types: bool) -> None:
    """Map the names for all test modules that are imported from now on."""

    def vectorize(*arguments: Any, target: str = "cuda", **options: Any) -> Any:
        ours = getattr(dv.lang, "vectorize", dv.vectorize)
        return ours(*arguments, target=device if target == "cuda" else target, **options)

    def vectorize_for_any_target(*arguments: Any, **options: Any) -> Any:
        chosen = vectorize if options.get("target") == "cuda" else numba.vectorize
        return chosen(*arguments, **options)

    renamed = {"to_device": dv.to_device, "device_array": dv.empty, "stream": dv.Queue}

    def in_cuda(name: str) -> Any:
        if name == "vectorize":
            return vectorize
        if state.importing and name in HARDWARE:
            return HARDWARE[name]
        real = vars(numba.cuda).get(name)
        is_type = isinstance(real, numba.types.Type)
        if name in ("types", "HAS_NUMBA") or (is_type and numba_types):
            return real
        if not hasattr(dv.lang, name) and name not in renamed:
            if is_type:
                return real
            if isinstance(real, ModuleType) and name not in PUBLIC_MODULES:
                return mapped(real)
            raise AttributeError(f"devferry.lang has no {name}")
        value = getattr(dv.lang, name, renamed.get(name))
        return noting_use(value) if MAKES_ARRAY.fullmatch(name) else value

    def in_numba(name: str) -> Any:
        if name == "vectorize":
            return vectorize_for_any_target
        if name == "guvectorize":
            return in_cuda(name)
        return mapped(getattr(numba, name))

    def in_errors(module: ModuleType, name: str) -> Any:
        real = getattr(module, name)
        is_ours = isinstance(real, type) and issubclass(real, numba.errors.NumbaError)
        return dv.CompileError if is_ours else real

    def mapped(real: Any) -> Any:
        name = real.__name__ if isinstance(real, ModuleType) else None
        if name in ("numba.core", "numba.cuda.core"):
            return facade(name, lambda part: mapped(getattr(real, part)))
        if name in ERROR_MODULES:
            return facade(name, functools.partial(in_errors, real))
        return {"numba": root, "numba.cuda": cuda, "numba.cuda.api": cuda}.get(name, real)

    def import_(
        name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        parent, _, last = name.rpartition(".")
        if fromlist and parent == "numba.cuda" and last in PUBLIC_MODULES:
            return in_cuda(last)
        return mapped(builtins.__import__(name, scope, local, fromlist, level))

    # With its real name, a failed `from numba.cuda import x` would fall back on `sys.modules`.
    root, cuda = facade("numba", in_numba), facade(dv.lang.__name__, in_cuda)
    dv.set_default(device=device)
    watch_launches()
    resolve_skips()
    support = vars(sys.modules["numba.cuda.tests.support"])
    support["errors"] = mapped(support["errors"])
    TestLoader.import_ = import_
    sys.meta_path.insert(0, TestLoader)
