"""Everything public has a signature, and rejects a wrong call as a Python function does."""

import copy
import inspect
import pickle
import pkgutil
import pydoc
from importlib import import_module

import pytest

import devferry as dv
from devferry._compiler.symbols import Intrinsic
from public_surface import sample_objects
from support import run_python

NATIVE_TYPES = (type(dv.copy), type(dv.Array.get))


def callables(samples):
    """Yields each public function and class, and each method both bound and unbound."""
    found = [module.name for module in pkgutil.walk_packages(dv.__path__, "devferry.")]
    for module in [dv, *(import_module(name) for name in found if "._" not in name)]:
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            is_ours = getattr(value, "__module__", "").startswith("devferry")
            if is_ours and (inspect.isroutine(value) or isinstance(value, type)):
                yield f"{module.__name__}.{name}", value
    for label, sample in samples.items():
        for cls in type(sample).__mro__:
            if not cls.__module__.startswith("devferry") or isinstance(sample, Intrinsic | tuple):
                continue
            for name, member in vars(cls).items():
                is_private = name.startswith("_") and not name.endswith("__")
                is_slot = isinstance(member, type(object.__init__) | type(len))
                is_method = callable(member) or isinstance(member, classmethod)
                if is_method and not (is_private or is_slot or isinstance(member, type)):
                    yield f"<{label}>.{name}", getattr(sample, name)
                    yield f"{cls.__name__}.{name}", getattr(cls, name)


@pytest.fixture(scope="module")
def surface(tmp_path_factory):
    with sample_objects(tmp_path_factory.mktemp("calls")) as samples:
        yield dict(callables(samples))


def wrong_calls(signature):
    """Yields arguments and keywords that do not fit, with what Python says about them."""
    parameters = signature.parameters.values()
    kinds = {each.kind for each in parameters}
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    needed = [each for each in parameters if each.default is each.empty]
    arguments = [None for each in needed if each in positional]
    keywords = {each.name: None for each in needed if each.kind == each.KEYWORD_ONLY}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        yield arguments, keywords | {"devcie": 0}, "got an unexpected keyword argument 'devcie'"
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield [None] * (len(positional) + 1), keywords, r"takes .* positional arguments? but \d+"
    if arguments:
        yield arguments[1:], keywords, "missing 1 required positional argument"
    if keywords:
        yield arguments, {}, r"missing \d+ required keyword-only argument"
    if positional and positional[-1].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD:
        again = {positional[-1].name: None}
        yield [None] * len(positional), keywords | again, "got multiple values for argument"


def test_the_walk_reaches_every_kind_of_callable(surface):
    expected = "devferry.save devferry.copy devferry.Pool devferry.Error Array.__eq__ <entry>.read"
    assert {*expected.split(), "Buffer.to_device", "<Shared>.open"} <= surface.keys()


def test_every_wrong_call_gets_pythons_message(surface):
    for name, function in surface.items():
        for arguments, keywords, message in wrong_calls(inspect.signature(function)):
            with pytest.raises(TypeError, match=rf"^[\w.<>]+\(\) {message}"):
                function(*arguments, **keywords)
                pytest.fail(f"{name} accepted {arguments} and {keywords}")


def test_the_compiled_functions_accept_what_their_signatures_say(surface):
    for name, function in surface.items():
        is_compiled = isinstance(getattr(function, "__func__", function), NATIVE_TYPES)
        if not is_compiled or name.endswith("__init__"):
            continue
        parameters = inspect.signature(function).parameters.values()
        if "self" not in [each.name for each in parameters]:
            named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
            try:
                function(**{each.name: object() for each in parameters if each.kind in named})
            except (TypeError, ValueError, LookupError, BufferError) as error:
                assert "incompatible function arguments" not in str(error), name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dv.to_device(1, devcie=0), r"to_device\(\) got an unexpected keyword argument"),
        (lambda: dv.view(b"a").get(1, 2), r"Array.get\(\) takes from 1 to 2 positional arguments"),
        (lambda: dv.Device(), r"Device.__init__\(\) missing 1 required .*: 'spec'"),
        (lambda: type("Mine", (dv.Pool,), {})(limt=1), r"Pool.__init__\(\) got an unexpected"),
        (lambda: dv.Array.get(3), r"Array.get\(\) does not apply to a 'int' object"),
        (lambda: dv.Pool("cpu", shareable="no"), "shareable must be True or False"),
        (lambda: dv.zeros("3"), "shape must be an integer"),
    ],
)
def test_a_message_names_the_function_and_the_cause(call, message):
    with pytest.raises(TypeError, match=f"^{message}"):
        call()


def test_a_subclass_has_the_signature_of_its_own_constructor():
    class Inherits(dv.Queue):
        pass

    class Overrides(dv.Queue):
        helper = dv.view

        def __init__(self, label): ...

    assert str(inspect.signature(Inherits)) == "(device=None)"
    assert str(inspect.signature(Overrides)) == "(label)"
    assert Overrides("").helper is dv.view


def test_help_shows_signatures_and_docstrings():
    text = pydoc.plain(pydoc.render_doc(dv))
    assert "\n    view(x)\n        An array over the memory of `x`" in text
    assert "ravel(self, /, order='C')" in text
    assert "to_device(data, *, device=None" in text


def test_compiled_functions_pickle_by_name(surface):
    for name, function in surface.items():
        owner = name.removeprefix("devferry.").partition(".")[0]
        if isinstance(function, NATIVE_TYPES) and owner in dv.__all__:
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


@pytest.mark.parametrize("modules", ["pyopencl, devferry", "devferry, pyopencl"])
def test_another_nanobind_extension_is_left_alone(modules):
    run_python(f"""
import copyreg, inspect, pickle, pytest, {modules}
foreign = pyopencl.get_platforms
assert type(foreign).__name__ == "nb_func"
assert type(foreign) not in copyreg.dispatch_table and not hasattr(foreign, "__signature__")
pytest.raises(TypeError, foreign, devcie=0).match("incompatible function arguments")
pytest.raises(TypeError, devferry.devices, devcie=0).match("unexpected keyword argument")
assert pickle.loads(pickle.dumps(devferry.Array.get)) is devferry.Array.get
""")
