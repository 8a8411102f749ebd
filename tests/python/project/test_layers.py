"""Dependencies point one way: in the core, in the bindings and in the Python package."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from support import ROOT

# In each list, a folder may use only itself and the folders before it.
CORE = [
    "support",
    "threads",
    "layout",
    "hostcopy",
    "runtime",
    "array",
    "exchange",
    "kernel",
    "serial/packing",
    "serial/format",
    "serial/io",
    "serial/ranks",
    "serial/background",
    "serial/sharing",
    "serial",
]
BINDINGS = [
    "bindings/common",
    "bindings/exchange",
    "bindings/placement",
    "bindings/memory",
    "bindings/kernels",
    "bindings/storage",
    "bindings",
]
BACK_ENDS = sorted(
    f"backends/{path.name}" for path in (ROOT / "src" / "backends").iterdir() if path.is_dir()
)
# These subfolders belong to the layer around them.
PARTS_OF_A_LAYER = [
    "hostcopy/convert",
    "hostcopy/simd",
    "runtime/shareable",
    "bindings/exchange/libraries",
    "bindings/exchange/protocols",
]

PUBLIC_HEADERS = {
    "support": ["error", "detail/small_vector"],
    "layout": ["casting", "dtype", "layout"],
    "runtime": ["buffer", "device", "placement", "pool", "queue"],
    "array": ["array", "copy", "plan"],
    "exchange": ["dlpack"],
    "kernel": ["kernel"],
    "serial/format": ["checkpoint", "store", "tree"],
    "serial/sharing": ["sharing"],
    "serial": ["background", "devferry"],
}
LAYER_OF_HEADER = {
    f"devferry/{name}.hpp": layer for layer, names in PUBLIC_HEADERS.items() for name in names
}

# Each source file, by the path under which it would be included.
SOURCES = {
    str(path.relative_to(base)): path
    for base, folder in ((ROOT / "src", ROOT / "src"), (ROOT, ROOT / "bindings"))
    for path in folder.rglob("*.[ch]pp")
}


def includes(path):
    """The project's own headers, whether in quotes or in angle brackets."""
    found = re.findall(r'^#include (["<])(.+)[">]', path.read_text(), re.MULTILINE)
    return [
        name for mark, name in found if mark == '"' or name in SOURCES or name in LAYER_OF_HEADER
    ]


def layer_of(name):
    folder = name.rpartition("/")[0]
    if folder in PARTS_OF_A_LAYER:
        return layer_of(folder)
    return LAYER_OF_HEADER.get(name, folder)


def strays(layer, allowed):
    """The includes of `layer` that lead outside the `allowed` layers."""
    files = [name for name in SOURCES if layer_of(name) == layer]
    assert files
    return [
        (name, header)
        for name in files
        for header in includes(SOURCES[name])
        if layer_of(header) not in allowed
    ]


def up_to(layers, last):
    return layers[: layers.index(last) + 1]


def test_every_folder_has_its_place():
    assert {layer_of(name) for name in SOURCES} == {*CORE, *BINDINGS, *BACK_ENDS, "backends"}


@pytest.mark.parametrize("layer", CORE)
def test_a_layer_uses_only_earlier_ones_and_no_back_end(layer):
    assert strays(layer, up_to(CORE, layer)) == []


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_back_end_uses_only_the_runtime(name):
    allowed = [*up_to(CORE, "runtime"), name]
    if name == "backends/sycl":
        allowed.append("backends/opencl")  # Intel's runtime uses the same loader and language.
    assert strays(name, allowed) == []


def test_public_headers_include_only_public_ones_of_earlier_layers():
    for path in (ROOT / "include").rglob("*.hpp"):
        own = CORE.index(LAYER_OF_HEADER[str(path.relative_to(ROOT / "include"))])
        assert all(CORE.index(LAYER_OF_HEADER[header]) <= own for header in includes(path)), path


@pytest.mark.parametrize("layer", BINDINGS)
def test_a_folder_of_the_bindings_uses_only_the_core_and_earlier_ones(layer):
    # Only the exchange code sees a vendor, and only through the back end's `exchange.hpp`.
    vendors = [f"{name}/exchange.hpp" for name in BACK_ENDS if layer == "bindings/exchange"]
    found = strays(layer, [*CORE, *up_to(BINDINGS, layer)])
    assert [(name, header) for name, header in found if header not in vendors] == []


def test_no_two_headers_define_a_class_of_one_name():
    """The linker would silently give both the members of one."""
    defined = []
    for path in [*SOURCES.values(), *(ROOT / "include").rglob("*.hpp")]:
        namespace = None
        pattern = r"^(namespace|class|struct) ([\w:]+)(?: final)? [:{]"
        for keyword, name in re.findall(pattern, path.read_text(), re.MULTILINE):
            if keyword == "namespace":
                namespace = name
            elif path.suffix == ".hpp":
                defined.append(f"{namespace}::{name}")
    assert "devferry::detail::Contents" in defined
    assert [name for name, count in Counter(defined).items() if count > 1] == []


def files_of_the_bindings_with(pattern):
    files = [path for name, path in SOURCES.items() if name.startswith("bindings/")]
    assert files
    return [path.name for path in files if pattern.search(path.read_text())]


def test_the_bindings_write_no_field_of_the_cores_memory():
    write = re.compile(r"memory(?:\(\))?(?:->|\.)[\w.]+(?: [|&+-]?= |\.(?:push|emplace)_back)")
    assert write.search("buffer.memory()->region.keeper = owner;")
    assert files_of_the_bindings_with(write) == []


def test_the_bindings_import_no_module_of_the_package():
    """A computed name could be one of the package's, so each import must spell its name out."""
    suspect = re.compile(
        r'(?:\bimport_|PyImport_Import\w*)\((?!"(?!devferry))|find_module\("devferry'
    )
    assert suspect.search('nb::module_::import_("devferry._kernel")')
    assert suspect.search("PyImport_ImportModule(name)")
    assert not suspect.search('nb::module_::import_("numpy")')
    assert files_of_the_bindings_with(suspect) == []


MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "python" / "devferry").rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def modules_used_by(source, package):
    """Includes imports inside functions, and strings that name a module for `import_module`."""
    used = set()
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            outer = package.rsplit(".", node.level - 1)[0] if node.level else None
            base = ".".join(filter(None, (outer, node.module)))
            for alias in node.names:
                used.add(f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("devferry."):
            used.add(node.value)
    return used & MODULES.keys()


IMPORTS = {
    name: modules_used_by(
        path.read_text(), name if path.stem == "__init__" else name.rpartition(".")[0]
    )
    for name, path in MODULES.items()
}


def test_every_way_to_import_is_seen():
    source = """
import devferry._errors
from devferry import _jit, jit
from ..types import Scalar
def late():
    from . import capture
    import_module("devferry.interop._packed_jax")
"""
    assert modules_used_by(source, "devferry._compiler.frontend") == {
        "devferry",
        "devferry._errors",
        "devferry._jit",
        "devferry._compiler.types",
        "devferry._compiler.frontend.capture",
        "devferry.interop._packed_jax",
    }


def test_no_module_name_is_put_together_at_run_time():
    """`modules_used_by` could not see such an import."""
    computed = re.compile(r"""import_module\(\s*(f["']|["']\.|["'][^"']*["']\s*[+%.])""")
    assert computed.search('import_module(f"devferry.{name}")')
    assert computed.search('import_module("._jit", "devferry")')
    assert [name for name, path in MODULES.items() if computed.search(path.read_text())] == []


def test_the_compiler_uses_little_of_the_package():
    used = {other for name in IMPORTS if "._compiler" in name for other in IMPORTS[name]}
    assert {name for name in used if "._compiler" not in name} <= {
        "devferry._core",
        "devferry._errors",
    }


def test_the_python_modules_import_each_other_in_no_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # Raises for a circle.
    assert order.index("devferry._pickling") < order.index("devferry._stored_kernels")


def test_the_registry_of_readers_is_a_leaf():
    assert IMPORTS["devferry._pickling"] == {"devferry._errors"}


@pytest.mark.parametrize(
    ("stage", "forbidden"),
    [
        ("frontend", ["passes", "emitter"]),
        ("passes", ["frontend", "emitter"]),
        ("emitter", ["frontend"]),
    ],
)
def test_the_compilers_stages_keep_apart(stage, forbidden):
    prefix = "devferry._compiler."
    used = {other for name in IMPORTS if name.startswith(prefix + stage) for other in IMPORTS[name]}
    assert f"{prefix}ir" in used
    assert [name for name in used if name.startswith(tuple(prefix + f for f in forbidden))] == []
