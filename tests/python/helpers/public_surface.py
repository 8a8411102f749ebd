"""What a Python program or a shell script can rely on, as facts about each public name.

A fact is a signature, such as "(x, *, queue=None)", or a phrase. Frozen releases hold these names
and phrases, so their spelling is permanent.
"""

import argparse
import contextlib
import inspect
import pkgutil
import types
from importlib import import_module

import devferry as dv
from devferry import _command
from devferry._compiler.frontend import intrinsics
from devferry._compiler.symbols import Intrinsic
from devferry.interop.dask import DevicePlugin
from signatures import accepts, signatures_of

# Special methods are called with positional arguments, so only their presence is recorded.
_OPERATORS = """
    bool bytes contains copy cuda_stream deepcopy enter exit float getitem int iter len setitem
"""
_PROTOCOLS = "array call cuda_array_interface dlpack dlpack_device sycl_usm_array_interface"
# These exist only to raise an error that says what to do instead.
_REFUSALS = {
    "<Kernel>.__call__",
    "<device function>.__call__",
    "<entry>.__array__",
    "<jit kernel>.__call__",
}
_NOT_CONSTRUCTED = (dv.Event, dv.Packed, dv.Plan, BaseException)


@contextlib.contextmanager
def sample_objects(folder):
    """One of each kind of object that the package hands out."""
    array, kernel = dv.zeros(1, "i4", device="cpu"), dv.jit("def f(a): pass")
    dv.save(folder / "file", {"a": array})
    with dv.open(folder / "file") as file:
        yield {
            "Array": array,
            "Buffer": array.buffer,
            "CheckpointManager": dv.CheckpointManager(folder),
            "Shard": dv.Shard(array, shape=2, offset=1),
            "Shared": dv.share(array),
            "Device": array.device,
            "Event": dv.Queue("cpu").record(),
            "Packed": dv.pack(array),
            "Plan": dv.plan([]),
            "Pool": dv.Pool("cpu"),
            "Queue": dv.Queue("cpu"),
            "Kernel": dv.Kernel("DV_KERNEL void f() {}", "f", "void()", language="portable"),
            "jit kernel": kernel,
            "configured kernel": kernel[1, 1],
            "device function": dv.jit("def f(a): return a", device=True),
            "ufunc": dv.vectorize("f8(f8)")("def f(a): return a"),
            "flags": array.flags,
            "cache info": kernel.cache_info(),
            "open file": file,
            "entry": file["a"],
            **{f"lang.{name}": getattr(dv.lang, name) for name in dv.lang.__all__},
        }


def describe(folder):
    """The facts by name. `folder` is for a scratch file."""
    found = [module.name for module in pkgutil.walk_packages(dv.__path__, "devferry.")]
    modules = [dv, *(import_module(name) for name in found if "._" not in name)]
    surface = {}
    for module in modules:
        surface |= _module(module)
    with sample_objects(folder) as samples:
        for label, sample in (samples | {"DevicePlugin": DevicePlugin()}).items():
            if not label.startswith("lang."):
                surface |= _instance(f"<{label}>", sample)
    return dict(sorted((surface | describe_command(_command._parser())).items()))


def describe_command(parser, command="$ devferry"):
    surface, position = {command: []}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                surface |= describe_command(inner, f"{command} {name}")
            continue
        facts = [f"takes {1 if action.nargs is None else action.nargs}"]
        facts += [f"may be {choice}" for choice in action.choices or ()]
        if isinstance(action, argparse._AppendAction):
            facts.append("may be repeated")
        if not action.required:
            facts.append("optional")
            if action.nargs != 0:
                facts.append(f"by default {action.default}")
        position += not action.option_strings
        for name in action.option_strings or [f"#{position}"]:
            surface[f"{command} {name}"] = facts
    return surface


def breaks(released, current):
    """Lists the changes in `current` that could break a program written against `released`."""
    found = []
    for name, facts in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        lost = [old for old in facts if not any(_implies(new, old) for new in current[name])]
        found += [f"{name} has lost {old!r}, and has {current[name]}" for old in lost]
    for name in sorted(current.keys() - released.keys()):
        command, _, argument = name.rpartition(" ")
        if command in released and argument[0] in "-#" and "optional" not in current[name]:
            found.append(f"{name} is newly required")
    return found


def _implies(new, old):
    return accepts(new, old) if new[0] == old[0] == "(" else new == old


def _public_names(subject):
    return [name for name in dir(subject) if not name.startswith("_")]


def _module(module):
    surface = {}
    for name in _public_names(module):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        surface[path] = ["in __all__"] * (name in getattr(module, "__all__", ()))
        if isinstance(value, type):
            surface[path] += _bases(value)
            if not issubclass(value, _NOT_CONSTRUCTED):
                surface[path] += signatures_of(value)
            for member in filter(lambda member: _is_own(value, member), _public_names(value)):
                facts = _value(getattr(value, member))
                if any(fact[0] == "(" and not fact.startswith("(self") for fact in facts):
                    surface[f"{path}.{member}"] = facts
        elif callable(value):
            surface[path] += _value(value)
        elif not inspect.ismodule(value):
            surface |= {f"{path}.{m}": _value(getattr(value, m)) for m in _public_names(value)}
    return surface


def _instance(label, sample):
    surface = {label: _bases(type(sample))}
    operators, protocols = (
        [f"__{name}__" for name in names.split() if f"__{name}__" in dir(sample)]
        for names in (_OPERATORS, _PROTOCOLS)
    )
    surface |= {f"{label}.{name}": [] for name in operators}
    for name in [*_public_names(sample), *protocols]:
        if inspect.isdatadescriptor(inspect.getattr_static(sample, name)):
            surface[f"{label}.{name}"] = ["attribute"]
        elif _is_own(type(sample), name):
            surface[f"{label}.{name}"] = _value(getattr(sample, name))
        elif hasattr(type(sample), name) and not isinstance(sample, DevicePlugin):
            # Built-in signatures vary with the Python version, and Dask's members with Dask's.
            surface[f"{label}.{name}"] = []
    return {name: facts for name, facts in surface.items() if name not in _REFUSALS}


def _is_own(cls, name):
    """Whether devferry defines this member, or gives it to each instance."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
    return owner.__module__.startswith("devferry")


def _bases(cls):
    def is_public(base):
        if base.__module__.startswith("devferry"):
            return base.__name__ in dv.__all__
        return base.__name__ not in ("object", "Generic")

    return [f"subclass of {base.__name__}" for base in cls.__mro__ if is_public(base)]


def _value(value):
    if isinstance(value, types.MethodWrapperType):
        return []  # A slot of a compiled type reports that it accepts any arguments.
    if isinstance(value, Intrinsic):
        if (known := intrinsics._INTRINSICS.get(value._name)) is None:
            return ["attribute"]
        names = [name + "=None" * (name in known.defaults) for name in known.parameters]
        return [f"({', '.join(names)})"]
    return signatures_of(value) if callable(value) else ["attribute"]
