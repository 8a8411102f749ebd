"""Seeded generators of kernel source, each with a NumPy version that gives the expected values."""

import itertools
import operator
import random
import textwrap
import warnings
from dataclasses import dataclass

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
REALS = ["bool", *INTEGERS, *FLOATS]
BINARY = ["+", "-", "*", "/", "//", "%", "<<", ">>", "&", "|", "^"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]
LITERALS = ["0", "1", "2", "3", "7", "(-1)", "(-5)", "100", "300", "0.5", "(-2.25)", "0.1", "True"]
FUNCTIONS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "xor", "lt", "ne", "imul"]


def is_float(array):
    return array.dtype.name in FLOATS


def where(condition, a, b):
    """Like `np.where`, but raises where it would promote two integers to float, as kernels do."""
    if np.result_type(a) == "bfloat16" or np.result_type(b) == "bfloat16":
        common = (a + b).dtype  # ml_dtypes has promotion rules for its ufuncs only.
        a, b = np.asarray(a).astype(common), np.asarray(b).astype(common)
    result = np.where(condition, a, b)
    if result.dtype.kind == "f" and all(np.result_type(each).kind in "iu" for each in (a, b)):
        raise TypeError("no integer type holds both")
    return result


def on_bits(name, array):
    """`popc`, `clz`, `ffs` or `brev`, from the digits that Python prints."""
    if array.dtype.kind not in "iu":
        raise TypeError("not an integer")
    unsigned, width = f"u{array.itemsize}", 8 * array.itemsize
    function = {
        "popc": lambda digits: digits.count("1"),
        "clz": lambda digits: (digits + "1").index("1"),
        "ffs": lambda digits: digits[::-1].find("1") + 1,
        "brev": lambda digits: int(digits[::-1], 2),
    }[name]
    results = [function(f"{value:0{width}b}") for value in array.view(unsigned).tolist()]
    return np.array(results, unsigned).view(array.dtype) if name == "brev" else np.array(results)


NAMES = {"np": np, "min": np.minimum, "max": np.maximum, "where": where}
NAMES |= {"operator": operator, "on_bits": on_bits}


def edge_values(name):
    if name == "bool":
        return np.array([False, True])
    if name in FLOATS:
        limits = ml_dtypes.finfo(name)
        special = [np.nan, np.inf, -np.inf, limits.max, -limits.tiny]
        return np.array(
            [0.0, -0.0, 1, -1, 0.1, 2.5, -7.5, 3, min(1e10, float(limits.max) / 8), *special], name
        )
    low, high, bits = np.iinfo(name).min, np.iinfo(name).max, np.iinfo(name).bits
    values = {0, 1, 2, 3, 7, bits - 1, bits, low, low + 1, high - 1, high, -1, -2, -7}
    return np.array(sorted(v for v in values if low <= v <= high), name)


def edge_columns(count, seed):
    """Two inputs of each type, named like `int8_a`. They hold every pair of its edge values."""
    rng = np.random.default_rng(seed)
    columns = {}
    for name in REALS:
        pairs = np.array(list(itertools.product(edge_values(name), repeat=2)), name)
        assert len(pairs) <= count
        pairs = rng.permutation(np.resize(pairs, (count, 2)))
        columns[f"{name}_a"], columns[f"{name}_b"] = map(np.ascontiguousarray, pairs.T)
    return columns


@dataclass
class Expression:
    """`source` is for a kernel, and `oracle` does the same to whole NumPy arrays."""

    source: str
    oracle: str

    @staticmethod
    def of(template, *operands, oracle=None):
        return Expression(
            template.format(*(each.source for each in operands)),
            (oracle or template).format(*(each.oracle for each in operands)),
        )

    def evaluate(self, columns):
        """Raises where NumPy refuses the types or a literal."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return eval(self.oracle, NAMES | columns)


def random_expression(rng, columns, depth):
    """A random expression that NumPy accepts. Its value is an array, never a bare literal."""
    while True:
        candidate = _draw(rng, columns, depth)
        try:
            candidate.evaluate(columns)
        except (TypeError, OverflowError, ValueError):
            continue
        return candidate


def _draw(rng, columns, depth):
    if depth == 0:
        return Expression.of(rng.choice(list(columns)))

    def operand():
        return random_expression(rng, columns, rng.randrange(depth))

    def pair():
        both = [operand(), Expression.of(rng.choice(LITERALS)) if rng.random() < 0.3 else operand()]
        return rng.sample(both, 2)

    form = rng.choice(
        ["binary"] * 5
        + ["compare", "chain", "unary", "cast", "call", "if", "logic", "operator", "bits", "selp"]
    )
    if form == "operator":
        template = f"operator.{rng.choice(FUNCTIONS)}({{}}, {{}})"
        # On arrays, the in-place form would change the oracle's inputs.
        return Expression.of(template, *pair(), oracle=template.replace("imul", "mul"))
    if form == "bits":
        name = rng.choice(["popc", "clz", "ffs", "brev"])
        return Expression.of(f"{name}({{}})", operand(), oracle=f"on_bits('{name}', {{}})")
    if form == "selp":
        operands = operand(), operand(), operand()
        return Expression.of("selp({}, {}, {})", *operands, oracle="where({}, {}, {})")
    if form in ("binary", "compare"):
        symbol = rng.choice(BINARY if form == "binary" else COMPARISONS)
        return Expression.of(f"({{}} {symbol} {{}})", *pair())
    if form == "chain":
        first, second = rng.choices(COMPARISONS, k=2)
        oracle = f"(({{0}} {first} {{1}}) & ({{1}} {second} {{2}}))"
        template = f"({{0}} {first} {{1}} {second} {{2}})"
        return Expression.of(template, operand(), operand(), operand(), oracle=oracle)
    if form == "unary":
        template = rng.choice(["(-{})", "(~{})", "abs({})", "(not {})"])
        return Expression.of(template, operand(), oracle="({} == 0)" if "not" in template else None)
    if form == "cast":
        value, name = operand(), rng.choice(REALS)
        if name in INTEGERS and is_float(value.evaluate(columns)):
            # In NumPy, casting a float outside the integer's range is processor-dependent.
            oracle = "where((0 <= {0}) & ({0} < 100), {0}, 1)"
            value = Expression.of("({0} if 0 <= {0} < 100 else 1)", value, oracle=oracle)
        return Expression.of(
            f"types.{name.replace('bool', 'bool_')}({{}})", value, oracle=f"{{}}.astype('{name}')"
        )
    if form == "call":
        return Expression.of(f"{rng.choice(['min', 'max'])}({{}}, {{}})", *pair())
    if form == "if":
        oracle = "where({1}, {0}, {2})"
        return Expression.of(
            "({0} if {1} else {2})", operand(), operand(), operand(), oracle=oracle
        )
    word, oracle = rng.choice([("and", "where({0}, {1}, {0})"), ("or", "where({0}, {0}, {1})")])
    return Expression.of(f"({{0}} {word} {{1}})", operand(), operand(), oracle=oracle)


def expression_kernel(expressions, columns):
    """A kernel that stores expression `k` in row `k` of `integers` or `floats`, by its type."""
    lines = ["i = grid(1)", "if i >= integers.shape[1]:", "    return"]
    lines += [f"{name} = {name}_column[i]" for name in columns]
    for k, expression in enumerate(expressions):
        table = "floats" if is_float(expression.evaluate(columns)) else "integers"
        lines.append(f"{table}[{k}, i] = {expression.source}")
    parameters = ", ".join(f"{name}_column" for name in columns)
    return f"def expressions(integers, floats, {parameters}):\n" + _indented(lines)


class ProgramWriter:
    """Writes functions of two integers. No variable changes type, so Python can run them too."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.types = {}
        self.loops = 0

    def function(self, name):
        self.types = dict(zip("abc", self.rng.choices(INTEGERS, k=3), strict=True))
        self.types["b"] = "int64"
        lines = [f"{v} = np.{t}({self.rng.choice('xy')})" for v, t in self.types.items()]
        lines += [*self.block(3, in_loop=False), self.result()]
        return f"def {name}(x, y):\n" + _indented(lines)

    def result(self):
        return "return np.int64(a), np.int64(b), np.int64(c)"

    def value(self, name):
        operands = [f"np.{name}({v})" for v in self.rng.choices([*self.types, "x", "y"], k=2)]
        symbol = self.rng.choice([each for each in BINARY if each != "/"])
        return f"({operands[0]} {symbol} {self.rng.choice([operands[1], '3', '1'])})"

    def test(self):
        left, right = self.value(self.rng.choice(INTEGERS)), self.rng.choice([*self.types, "2"])
        simple = f"{left} {self.rng.choice(COMPARISONS)} {right}"
        joint = self.rng.choice(["", "", " and ", " or "])
        return simple + joint + f"{self.rng.choice('abc')} & 1" * bool(joint)

    def block(self, depth, in_loop):
        return [
            line for _ in range(self.rng.randint(2, 3)) for line in self.statement(depth, in_loop)
        ]

    def nested(self, depth, in_loop):
        return [f"    {line}" for line in self.block(depth - 1, in_loop)]

    def statement(self, depth, in_loop):
        rng = self.rng
        form = rng.choice(
            ["assign", "augment", "swap", "leave", *["if", "for", "while"] * depth][:8]
        )
        first, second = rng.sample(list(self.types), 2)
        if form == "assign":
            return [f"{first} = {self.value(self.types[first])}"]
        if form == "augment":
            return [f"{first} {rng.choice('+-*^')}= {self.value(self.types[first])}"]
        if form == "swap":
            values = f"np.{self.types[first]}({second}), np.{self.types[second]}({first})"
            return [f"{first}, {second} = {values}"]
        if form == "leave":
            jump = rng.choice(["break", "continue"]) if in_loop else self.result()
            return [f"if {self.test()}:", f"    {jump}"]
        otherwise = ["else:", *self.nested(depth, in_loop)] if rng.random() < 0.4 else []
        if form == "if":
            return [f"if {self.test()}:", *self.nested(depth, in_loop), *otherwise]
        self.loops += 1
        counter = f"k{self.loops}"
        if form == "for":
            bounds = rng.choice(["b % 4", "-2, b % 3", "5, b % 5, -2", "0, 6, 2 + b % 3"])
            ranges = f"range({bounds})", "reversed(range(b % 3 + 1))", "(4, 1, 7)"
            head = [f"for {counter}, other in zip{ranges[0], rng.choice(ranges)}:".replace("'", "")]
            head.append(f"    b += np.int64({counter}) - 2 * np.int64(other)")
        else:
            head = [f"{counter} = 0", f"while {counter} < 3 and ({self.test()}):"]
            head.append(f"    {counter} += 1")
        return [*head, *self.nested(depth, True), *otherwise]


def random_subscript(rng, shape):
    """Two subscripts that leave an array. `n[i]` is `i - 9`, which a kernel learns at run time."""

    def number(value):
        return rng.choice([str(value), f"n[{value + 9}]"])

    def cut():
        start, stop = (rng.choice(["", "", number(rng.randint(-9, 9))]) for _ in range(2))
        return f"{start}:{stop}:{rng.choice(['', number(rng.choice([-3, -2, -1, 1, 2, 3]))])}"

    items = [rng.choice([cut(), cut(), ":", number(rng.randrange(-n, n))]) for n in shape]
    items[rng.randrange(len(items))] = rng.choice([cut(), "...", f"None, {cut()}"])
    return f"[{', '.join(items)}]{rng.choice(['', '.T'])}[{cut()}]"


def random_record(rng, depth):
    fields = []
    for name in "pqrs"[: rng.randint(2, 4)]:
        is_nested = depth > 1 and rng.random() < 0.3
        dtype = random_record(rng, depth - 1) if is_nested else rng.choice([*REALS, "c8", "c16"])
        fields.append((name, dtype, rng.choice([(), (), (2,), (2, 1)])))
    return np.dtype(fields, align=rng.random() < 0.5)


def record_paths(dtype):
    """The subscripts that lead from a record to each number in it."""
    if dtype.subdtype:
        inner = record_paths(dtype.base)
        return [f"{list(at)}{path}" for at in np.ndindex(dtype.shape) for path in inner]
    if dtype.names is None:
        return [""]
    return [f"['{name}']{path}" for name in dtype.names for path in record_paths(dtype[name])]


def _indented(lines):
    return textwrap.indent("\n".join(lines), "    ") + "\n"
