"""Every public name, with its members and parameters. Each is kept for ever, so add few."""

import ast
import inspect
import pickle
import pkgutil
import re
from importlib import import_module

import cloudpickle
import pytest

import devferry as dv
from devferry.interop.dask import DevicePlugin
from public_surface import sample_objects
from support import ROOT

PLACEMENT = "device=None, queue=None, allocator=None, kind=None"
SAVE = (
    "(path, tree, *, metadata=None, durable=True, progress=None, max_shard_size=None, group=None)"
)
NAME = None  # Marks a name that is never called, or is called only inside a kernel.

TYPES = [
    "bool_",
    "boolean",
    "int8",
    "int16",
    "int32",
    "int64",
    "intp",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uintp",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "double",
    "complex64",
    "complex128",
    "void",
]
TYPE_ALIASES = [
    "b1",
    "i1",
    "i2",
    "i4",
    "i8",
    "u1",
    "u2",
    "u4",
    "u8",
    "f2",
    "f4",
    "f8",
    "c8",
    "c16",
    "byte",
    "intc",
    "int_",
    "uintc",
    "uint",
    "none",
]
INTRINSICS = [
    "brev",
    "cbrt",
    "clz",
    "const",
    "ffs",
    "fma",
    "fp16",
    "popc",
    "selp",
    "syncthreads_and",
    "syncthreads_count",
    "syncthreads_or",
    "threadfence",
    "threadfence_block",
    "threadfence_system",
]
RANDOM = ["init_xoroshiro128p_state", "uint64_to_unit_float32", "uint64_to_unit_float64"]
RANDOM += [f"xoroshiro128p_{name}" for name in ("dtype", "type", "jump", "next")]
RANDOM += [f"xoroshiro128p_{a}_float{b}" for a in ("uniform", "normal") for b in (32, 64)]
FORALL = "(n, tpb=0, stream=0, sharedmem=0, *, queue=None)"

MODULES = {
    "devferry": {
        "Array": f"(shape, dtype, *, buffer=None, offset=0, strides=None, order='C', {PLACEMENT})",
        "Buffer": f"(nbytes=0, *, size=None, alignment=0, {PLACEMENT})",
        "CheckpointManager": "(folder, *, keep=None, group=None)",
        "CompileError": NAME,
        "Device": "(spec)",
        "DeviceError": NAME,
        "Error": NAME,
        "Event": NAME,
        "FormatError": NAME,
        "Kernel": "(source, name, signature, *, language, options=())",
        "OutOfMemoryError": NAME,
        "Packed": NAME,
        "PlacementWarning": NAME,
        "Plan": NAME,
        "Pool": "(device=None, *, kind='device', limit=None, shareable=False)",
        "Queue": "(device=None)",
        "Shard": "(local, *, shape, offset)",
        "Shared": NAME,
        "copy": "(dst, src, *, casting='equiv', queue=None)",
        "copy_host_to_ptr": "(data, ptr, *, device, queue=None)",
        "copy_ptr_to_host": "(ptr, out, *, device, queue=None)",
        "devices": "()",
        "empty": f"(shape, dtype=None, order='C', *, {PLACEMENT})",
        "empty_like": f"(x, dtype=None, order='K', *, shape=None, {PLACEMENT})",
        "explain": "(dst, src, *, casting='equiv')",
        "from_dlpack": "(x, *, device=None, copy=None)",
        "interop": NAME,
        "jit": "(subject=None, /, *, device=False, boundscheck=False, **hints)",
        "lang": NAME,
        "load": "(path, *, framework=None, like=None, select=None, dtype=None, mmap=False, "
        f"verify=True, trust_code=False, progress=None, {PLACEMENT})",
        "load_into": "(path, target, *, casting='equiv', strict=True, select=None, verify=True, "
        "trust_code=False, progress=None)",
        "open": "(path, *, verify=True)",
        "pack": "(obj)",
        "plan": "(pairs, *, casting='equiv')",
        "save": SAVE,
        "save_async": SAVE,
        "set_default": f"(*, {PLACEMENT})",
        "share": "(obj)",
        "to_device": f"(x, *, dtype=None, order='K', {PLACEMENT})",
        "using": f"(*, {PLACEMENT})",
        "vectorize": "(signatures, *, target=None, **hints)",
        "view": "(x)",
        "zeros": f"(shape, dtype=None, order='C', *, {PLACEMENT})",
        "zeros_like": f"(x, dtype=None, order='K', *, shape=None, {PLACEMENT})",
    },
    "devferry.interop": {"dask": NAME, "pyopencl": NAME, "torch": NAME},
    "devferry.interop.dask": {"DevicePlugin": "(device=None, *, pool=True, limit=None)"},
    "devferry.interop.pyopencl": {"enable_pickling": "()", "export": "(array)"},
    "devferry.interop.torch": {
        "StorageReader": "(path, *, trust_code=False)",
        "StorageWriter": "(path)",
    },
    "devferry.lang": {
        **dict.fromkeys(["atomic", "local", "shared", "syncthreads", "grid", "gridsize"], NAME),
        **dict.fromkeys(["blockDim", "blockIdx", "gridDim", "threadIdx"], NAME),
        **dict.fromkeys([*TYPES, *INTRINSICS, "from_dtype", "random", "types"], NAME),
        "jit": "(subject=None, /, *, device=False, boundscheck=False, **hints)",
        "device_array": "(shape, dtype='float64', strides=None, order='C', stream=0)",
        "device_array_like": "(ary, stream=0)",
        "stream": "()",
        "synchronize": "()",
        "to_device": "(obj, stream=0, copy=True, to=None)",
    },
    "devferry.lang.random": {
        **dict.fromkeys(RANDOM, NAME),
        "create_xoroshiro128p_states": "(n, seed, subsequence_start=0, stream=0)",
        "init_xoroshiro128p_states": "(states, seed, subsequence_start=0, stream=0)",
    },
    "devferry.lang.types": {
        **dict.fromkeys([*TYPES, *TYPE_ALIASES], NAME),
        "Array": "(dtype, ndim, layout, readonly=False)",
        "Tuple": "(types)",
        "UniTuple": "(dtype, count)",
        "from_dtype": "(dtype)",
    },
}


def attributes(names):
    return dict.fromkeys(names.split(), NAME)


MEMBERS = {
    "Array": {
        **attributes(
            "T buffer device dtype flags itemsize kind nbytes ndim offset shape size strides"
        ),
        "astype": f"(dtype, *, order='K', {PLACEMENT})",
        "copy": f"(order='K', *, {PLACEMENT})",
        "copy_to_host": "(out=None, stream=None, *, ary=None, queue=None)",
        "copy_to_device": "(ary, stream=None, *, queue=None)",
        "fill": "(v)",
        "get": "(out=None, *, queue=None)",
        "item": "()",
        "ravel": "(order='C')",
        "reshape": "(*shape, order='C')",
        "set": "(x, *, queue=None)",
        "tobytes": "(stream=None, *, queue=None)",
        "transpose": "(*axes)",
        "view": "(dtype=...)",
    },
    "Buffer": {
        **attributes("alignment device kind nbytes owner ptr readonly size"),
        "copy": f"(*, {PLACEMENT})",
        "copy_from_device": "(obj, *, queue=None)",
        "copy_from_host": "(data, *, queue=None)",
        "copy_to_host": "(out=None, stream=None, *, ary=None, queue=None)",
        "fill": "(byte)",
        "from_pointer": "(ptr, nbytes, *, device, owner=None)",
        "prefetch": "(device=None, *, queue=None)",
        "to_device": f"(data, *, {PLACEMENT})",
        "tobytes": "(stream=None, *, queue=None)",
    },
    "CheckpointManager": {
        "latest": "()",
        "path": "(step)",
        "save": "(step, tree)",
        "steps": "()",
        "wait": "()",
    },
    "Shard": attributes("local offset shape"),
    "Shared": {"close": "()", "open": "(*, readonly=False)"},
    "Device": attributes("backend kinds name") | {"trim": "()"},
    "Event": {"done": NAME, "synchronize": "()"},
    "Packed": {"nbytes": NAME, "unpack": f"(*, {PLACEMENT})"},
    "Plan": {"run": "(*, queue=None)"},
    "Pool": {**attributes("active_bytes held_bytes"), "trim": "()"},
    "Queue": {"device": NAME, "record": "()", "synchronize": "()", "wait": "(event)"},
    "Kernel": {"cache_info": "()", "forall": FORALL},
    "jit kernel": {"cache_info": "()", "forall": FORALL, "py_func": NAME},
    "configured kernel": {**attributes("blockdim griddim"), "cache_info": "()"},
    "device function": attributes("py_func"),
    "ufunc": {"cache_info": "()", "py_func": NAME},
    "flags": attributes("c_contiguous f_contiguous forc writeable"),
    "cache info": attributes("compiled loaded count index"),
    "open file": {**attributes("metadata get items keys values"), "close": "()"},
    "entry": {
        **attributes("dtype shape"),
        "read": f"(dtype=None, *, {PLACEMENT})",
        "read_into": "(dst, *, casting='equiv')",
    },
    "lang.atomic": attributes(
        "add sub and_ or_ xor inc dec min max nanmin nanmax exch cas compare_and_swap"
    ),
    "lang.const": attributes("array_like"),
    "lang.grid": {},
    "lang.local": attributes("array"),
    "lang.shared": attributes("array"),
}

# The names declared directly in `namespace devferry`.
HEADERS = {
    "array.hpp": "Array to_device",
    "background.hpp": "CheckpointManager ManagerOptions PendingSave save_async",
    "buffer.hpp": "Buffer",
    "casting.hpp": "Casting",
    "checkpoint.hpp": "Checkpoint Group LoadIntoOptions LoadOptions Metadata Progress SaveOptions "
    "load load_into open save",
    "copy.hpp": "clone copy copy_host_to_ptr copy_ptr_to_host explain fill",
    "devferry.hpp": "",
    "device.hpp": "Device MemoryKind devices parse_memory_kind to_string",
    "dlpack.hpp": "DlpackOptions from_dlpack to_dlpack",
    "dtype.hpp": "DType",
    "error.hpp": (
        "BufferError CompileError DeviceError Error FormatError OutOfMemoryError TypeError"
    ),
    "kernel.hpp": "Kernel LaunchConfig",
    "layout.hpp": "ByteRange Dims Ellipsis Index Layout NewAxis Order Slice kMaxRank",
    "placement.hpp": "Allocator Placement set_default",
    "plan.hpp": "Plan",
    "pool.hpp": "Pool PoolOptions",
    "queue.hpp": "Event Queue",
    "sharing.hpp": "Shared share",
    "store.hpp": "Pace Sink Source Store",
    "tree.hpp": "Shard Tree",
}


def public_names(subject):
    return {name for name in dir(subject) if not name.startswith("_")}


def without_types(definition):
    """The parameters of a `def`, without annotations, `self` or `cls`."""
    arguments = definition.args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^\((self|cls)\b(, )?", "(", f"({ast.unparse(arguments)})")


def parameters(function):
    text = f"def function{inspect.signature(function)}".replace("=Ellipsis", "=...")
    return without_types(ast.parse(f"{text}: ...").body[0])


def assert_surface(subject, expected):
    assert public_names(subject) == set(expected)
    called = {name: wanted for name, wanted in expected.items() if wanted is not NAME}
    assert {name: parameters(getattr(subject, name)) for name in called} == called


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with sample_objects(tmp_path_factory.mktemp("api")) as objects:
        yield objects


def test_the_public_modules():
    found = [module.name for module in pkgutil.walk_packages(dv.__path__, "devferry.")]
    assert {"devferry", *(name for name in found if "._" not in name)} == set(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_the_names_in_a_module(name):
    module = {each: import_module(each) for each in MODULES}[name]
    assert_surface(module, MODULES[name])
    # devferry.interop has no `__all__`, so that `import *` loads none of its adapters.
    exported = set() if name == "devferry.interop" else set(MODULES[name]) - {"interop", "random"}
    assert set(getattr(module, "__all__", ())) == exported


@pytest.mark.parametrize("name", MEMBERS)
def test_the_members_of_an_object(samples, name):
    assert_surface(samples[name], MEMBERS[name])


def test_exceptions_and_the_plugin_add_only_what_their_bases_ask_for():
    for name in dv.__all__:
        if isinstance(cls := getattr(dv, name), type) and issubclass(cls, Exception):
            assert public_names(cls) == public_names(Exception)
    added = public_names(DevicePlugin()) - public_names(DevicePlugin.__base__)
    assert added <= {"name", "setup", "teardown"}


def test_everything_has_a_docstring():
    for name in dv.__all__:
        value = getattr(dv, name)
        members = vars(value) if isinstance(value, type) else {}
        for each in [value, *(members[member] for member in public_names(value) & set(members))]:
            docstring = getattr(each, "__func__", each).__doc__
            assert docstring and not docstring.startswith("(self)"), (name, each)


def test_the_stub_matches_the_extension():
    def keywords(text):
        return text.replace("**placement", PLACEMENT).replace("*, ", "")

    def functions(body):
        """Maps each name to its definition, or to the first of its overloads."""
        return {node.name: node for node in reversed(body) if isinstance(node, ast.FunctionDef)}

    stub = ast.parse((ROOT / "python" / "devferry" / "_core.pyi").read_text()).body
    classes = {node.name: node.body for node in stub if isinstance(node, ast.ClassDef)}
    declared = {*functions(stub), *(name for name in classes if not name.startswith("_"))}
    assert declared == public_names(dv._core) - {"ambient", "nb_type"}

    native = {name for name in functions(stub) if getattr(dv, name, 0) is getattr(dv._core, name)}
    assert native
    for name in native:
        node = functions(stub)[name]
        assert keywords(without_types(node)) == keywords(MODULES["devferry"][name])
    for name in MEMBERS.keys() & classes.keys():
        inherited = classes["_Exports"] if name in ("Array", "Buffer") else []
        members = functions(inherited + classes[name])
        assert {each for each in members if each[0] != "_"} == set(MEMBERS[name])
        for member, wanted in (MEMBERS[name] | {"__init__": MODULES["devferry"][name]}).items():
            if wanted is not NAME:
                assert keywords(without_types(members[member])) == keywords(wanted), member


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_functions_and_methods_can_be_sent_to_a_worker(pickler):
    for function in [*(getattr(dv, name) for name in dv.__all__ if name != "lang"), dv.Array.get]:
        assert pickle.loads(pickler.dumps(function)) is function
    assert pickle.loads(pickler.dumps(dv.Buffer.to_device))(b"ab", device="cpu").tobytes() == b"ab"
    assert pickle.loads(pickler.dumps(dv.to_device([1, 2], device="cpu").get))().tolist() == [1, 2]
    with pytest.raises(TypeError, match="cannot pickle"):
        pickler.dumps(dv._core.is_gpu)


def test_the_names_in_the_cpp_headers():
    declaration = re.compile(
        r"^(?:(?:class|struct|enum class|using) (\w+) [^;]"
        r"|inline constexpr \S+ (\w+)|\w[\w:<>*]* (\w+)\()",
        re.MULTILINE,
    )
    found = {
        path.name: {"".join(groups) for groups in declaration.findall(path.read_text())}
        for path in (ROOT / "include" / "devferry").glob("*.hpp")
    }
    assert found == {name: set(names.split()) for name, names in HEADERS.items()}
    documented = (ROOT / "docs" / "cpp.md").read_text()
    assert [name for name in set().union(*found.values()) if f"`{name}`" not in documented] == []
