"""Runs a printed algorithm as a reader would: from its TeX and its legend, and no more.

It knows nothing of the spec. So a wrong bracket, time index, product sign or symbol gives
other numbers than the reference's, or reads a variable that has no value.
"""

import math
import re

import torch

from optgen.checking import reference_math
from optgen.checking.reference_draws import drawn

SPACING = re.compile(
    r"\\(?:allowbreak|penalty\d+|displaystyle|left|right|bigg[lr]|nolimits)(?![a-z])|(?<!\\)\\ "
)
PIECES = re.compile(r"(\\(mathit|operatorname|mathrm)\{[^{}]*)\}\s*\\\2\{")
"""A long name is in pieces."""
TOKEN = re.compile(
    r"\\text\{``\}.*?\\text\{''\}|\\(?:text|textbf|begin|end)\{[^}]*\}|\\[A-Za-z]+|\\.|\d+(?:\.\d+)?|\S"
)
COMPARISONS = {
    "<": "lt",
    ">": "gt",
    r"\le": "le",
    r"\ge": "ge",
    "=": "eq",
    r"\ne": "ne",
}
FENCES = {r"\lvert": "Abs", r"\lfloor": "floor", r"\lceil": "ceiling"}
KNOWN_TO_TEX = {rf"\{x}": x for x in "max min exp log sin cos tanh arctan".split()}
WORDS = {"true": True, "false": False, "none": None, "NaN": math.nan}
ACCENTS = (r"\hat", r"\bar", r"\tilde", r"\mathit")
THETA = (r"\theta", ())
SEED = 5


def apply(op, *values):
    return reference_math.apply(op, list(values))


def is_single(value):
    return not isinstance(value, torch.Tensor) or not value.ndim


class Formula:
    """Parses TeX to nested tuples."""

    def __init__(self, tex):
        tex = SPACING.sub(" ", tex)
        while PIECES.search(tex):
            tex = PIECES.sub(r"\1", tex)
        self.tokens = TOKEN.findall(tex)[::-1]

    def peek(self):
        return self.tokens[-1] if self.tokens else ""

    def takes(self, *tokens):
        return self.tokens.pop() if self.peek() in tokens else None

    def needs(self, token):
        assert self.takes(token), (token, self.tokens[::-1])

    def group(self):
        """The text of the next token or of the next pair of braces."""
        if not self.takes("{"):
            return self.tokens.pop()
        found, depth = [], 1
        while depth := depth + {"{": 1, "}": -1}.get(self.peek(), 0):
            found.append(self.tokens.pop())
        self.needs("}")
        return " ".join(found)

    def name(self):
        return self.group().replace(" ", "").replace("\\_", "_")

    def all(self):
        items = [self.choice()]
        while self.takes(r"\times"):
            items.append(self.choice())
        assert not self.tokens, self.tokens[::-1]
        return ("tuple", *items) if items[1:] else items[0]

    def choice(self):
        value = self.chain(self.both, {r"\textbf{or}": "logical_or"})
        if not self.takes(r"\textbf{if}"):
            return value
        test = self.chain(self.both, {r"\textbf{or}": "logical_or"})
        self.needs(r"\textbf{else}")
        return "where", test, value, self.choice()

    def chain(self, operand, signs):
        value = operand()
        while sign := self.takes(*signs):
            value = signs[sign], value, operand()
        return value

    def both(self):
        return self.chain(self.test, {r"\textbf{and}": "logical_and"})

    def test(self):
        if self.takes(r"\textbf{not}"):
            return "logical_not", self.test()
        left, tests = self.chain(self.sum, {r"\bmod": "remainder"}), []
        if self.takes(r"\text{ is given}"):
            return "given", left
        while sign := self.takes(*COMPARISONS):
            right = self.chain(self.sum, {r"\bmod": "remainder"})
            tests.append((COMPARISONS[sign], left, right))
            left = right
        return ("logical_and", *tests) if tests[1:] else tests[0] if tests else left

    def sum(self):
        value = ("neg", self.each()) if self.takes("-") else self.each()
        while sign := self.takes("+", "-"):
            value = "add" if sign == "+" else "sub", value, self.each()
        return value

    def each(self):
        return self.chain(
            lambda: self.chain(self.factors, {"/": "div"}), {r"\odot": "mul"}
        )

    def factors(self):
        found = [self.power()]
        while self.takes(r"\,", r"\cdot"):
            found.append(self.power())
        return ("side by side", *found) if found[1:] else found[0]

    def power(self):
        value = self.atom()
        while self.takes("["):
            value = "item", value, *self.until("]")
        if not self.takes("^"):
            return value
        above = self.group()
        return (
            ("transpose", value) if above == r"\top" else ("pow", value, parsed(above))
        )

    def until(self, end):
        items = []
        while not self.takes(end):
            items.append(self.choice())
            self.takes(",")
        return items

    def rows(self, end):
        rows = [[]]
        while not self.takes(end):
            if self.takes("\\\\"):
                rows.append([])
            elif not self.takes("&", r"\text{if }", r"\text{otherwise}"):
                rows[-1].append(self.choice())
        return rows

    def below(self):
        return self.group() if self.takes("_") else ""

    def atom(self):
        token = self.tokens.pop()
        if token[0].isdigit():
            return "constant", float(token)
        if token.startswith(r"\text{``}"):
            return "constant", re.search(r"mathrm *\{(.*?)\}", token)[1].replace(
                "\\", ""
            ).replace(" ", "")
        if token in (r"\infty", r"\pi"):
            return "constant", math.inf if token == r"\infty" else math.pi
        if token == r"\mathrm":
            return "constant", WORDS[self.name()]
        if token == "(":
            if self.takes(")"):
                return ("tuple",)
            first = self.choice()
            if self.takes(")"):
                return first
            self.needs(",")
            return "tuple", first, *self.until(")")
        if token in FENCES:
            return FENCES[token], *self.until(token.replace("l", "r", 1))
        if token == r"\lVert":
            inner = self.until(r"\rVert")
            return "reduce", "norm", self.below(), *inner
        if token == r"\frac":
            return "div", parsed(self.group()), parsed(self.group())
        if token == r"\sqrt":
            return "sqrt", parsed(self.group())
        if token == r"\mathbf":
            return (
                ("eye", parsed(self.below()))
                if self.name() == "I"
                else self.indicator()
            )
        if token == r"\begin{cases}":
            *rows, (value,) = self.rows(r"\end{cases}")
            for chosen, test in reversed(rows):
                value = "where", test, chosen, value
            return value
        if token.startswith(r"\begin"):
            return "tuple", *(
                ("tuple", *row) for row in self.rows(token.replace("begin", "end"))
            )
        if token == r"\operatorname" or token in KNOWN_TO_TEX:
            return self.call(KNOWN_TO_TEX.get(token) or self.name())
        return self.variable(token)

    def indicator(self):
        self.needs("[")
        return "where", *self.until("]"), ("constant", 1.0), ("constant", 0.0)

    def call(self, name):
        below = self.below()
        self.needs("(")
        args = self.until(")")
        if name in ("sum", "mean") or name in ("max", "min") and len(args) == 1:
            return (
                "reduce",
                {"max": "amax", "min": "amin"}.get(name, name),
                below,
                args[0],
            )
        return "call", name, *args

    def variable(self, stem):
        stem += f"{{{self.name()}}}" if stem in ACCENTS else ""
        while self.takes("'"):
            stem += "'"
        below = self.below()
        return (
            "variable",
            stem,
            tuple(x.replace(" ", "") for x in below.split(",") if x),
            below,
        )


def parsed(tex):
    return Formula(tex).all()


class Returned(Exception):
    pass


class Skipped(Exception):
    pass


def nested(rows, depth):
    """Rows as (text, the rows under it)."""
    found = []
    while rows and rows[0][0] == depth:
        found.append((rows.pop(0)[1], nested(rows, depth + 1)))
    return found


class PrintedOptimizer:
    """Steps one tensor. Attributes: `states`, by their symbols without the time index."""

    def __init__(self, latex, weights):
        self.shape, self.step_count, self.families = weights.shape, 0, set()
        sections = dict(
            re.findall(
                r"^\\hangindent=1em \\textbf\{(\w+)[^}]*\} (.*) \\par", latex, re.M
            )
        )
        size = re.search(r"of shape \$(.*?)_0", sections["Input"])
        self.size_letter = size and size[1]
        rows = re.findall(r"^\\Line\{(\d+)\}\$(.*)\$(?: \\par\\nobreak)?$", latex, re.M)
        tidy = [
            (int(depth), " ".join(SPACING.sub(" ", x).split())) for depth, x in rows
        ]
        self.assigned = {x.partition(r" \gets")[0] for _, x in tidy}
        (_, self.body), *others = nested(tidy, 0)
        self.functions = {}
        for head, body in others:
            _, name, *parameters = parsed(head.partition(" ")[2])
            self.functions[name] = parameters, body
        self.constants = {}
        for text in re.findall(
            r"\$(.*?)\$",
            sections.get("Hyperparameters", "") + sections.get("Constants", ""),
        ):
            name, _, value = text.partition(" = ")
            self.constants[parsed(name)[1:3]] = self.value(parsed(value), {})
        self.starts = re.findall(
            r"\$([^$]*?) = ([^$]*)\$(?: \(((?:[^$)]|\$[^$]*\$)*)\))?",
            sections.get("Initial", ""),
        )
        self.states, self.shapes, self.latex = (
            {THETA: weights},
            {THETA: self.shape},
            latex,
        )
        self.has_started = False

    def start(self, gradient):
        names = {(r"\theta", ("0",)): self.states[THETA], ("g", ("1",)): gradient}
        for name, value, remark in self.starts:
            _, stem, below, _ = parsed(name)
            index = re.search(r"for each dimension \$(.*)\$", remark)
            if index:
                self.families.add(key := (stem, below[:-2]))
                each = (
                    {**names, parsed(index[1])[1:3]: i} for i in range(len(self.shape))
                )
                self.states[key] = tuple(self._first(value, remark, x) for x in each)
                continue
            first = self._first(value, remark, names)
            before = re.sub(r"0(\}?)$", "t\\1", name)
            if below[-1:] == ("0",) and any(
                before in target for target in self.assigned
            ):
                self.states[stem, below[:-1]] = first
                self.shapes[stem, below[:-1]] = getattr(first, "shape", None)
            else:
                self.constants[stem, below] = first
        self.has_started = True

    def _first(self, tex, remark, names):
        value, shape = self.value(parsed(tex), names), list(self.shape)
        if "for the model" in remark or "for each group" in remark:
            return value
        if written := re.search(r"of shape \$(.*?)\$", remark):
            sizes = self.value(parsed(written[1]), names)
            # A state that these settings never use may have no sizes.
            shape = [int(x) if x and x == x else 0 for x in sizes]
        elif "one number" in remark:
            shape = []
        elif "a number for each" in remark and len(shape) >= (
            back := 1 if "row" in remark else 2
        ):
            shape[-back] = 1
        return reference_math.fitted(value, torch.Size(shape))

    def step(self, gradient, **inputs):
        self.gradient, self.inputs = gradient, inputs
        self.step_count += 1
        names = {(stem, (*below, "t-1")): x for (stem, below), x in self.states.items()}
        names["t", ()] = self.step_count
        try:
            self.run(self.body, names)
        except Skipped:
            self.step_count -= 1
            return
        for stem, below in self.states:
            if (key := (stem, (*below, "t"))) in names:
                self.states[stem, below] = names[key]
            else:
                assert "keeps its value" in self.latex

    def call(self, name):
        names = dict(self.states)
        self.run(self.functions[name][1], names)
        for key in names.keys() & self.constants.keys():
            self.constants[key] = names[key]
        self.states = {key: names[key] for key in self.states}

    def run(self, rows, names):
        is_settled = False
        for text, body in rows:
            word, rest = re.fullmatch(
                r"(?:\\textbf\{([a-z ]+)\})?(.*?)(?:\\textbf\{(?:then|do)\})?", text
            ).groups()
            if word in ("if", "else if", "else"):
                is_settled &= word != "if"
                if not is_settled and (
                    word == "else" or self.value(parsed(rest), names)
                ):
                    is_settled = True
                    self.run(body, names)
            elif word == "for":
                self._loop(rest, body, names)
            elif word == "return":
                raise Returned(self.value(parsed(rest), names))
            elif word == "skip":
                raise Skipped
            elif word == "receive":
                name, key = re.fullmatch(r"(.*) \(\\mathrm\{(.*)\}\)", rest).groups()
                if key in self.inputs:
                    names[parsed(name)[1:3]] = self.inputs[key]
            else:
                left, right = rest.split(r"\gets")
                is_gradient = right.strip() == r"\nabla \mathcal{L}_t(\theta_{t-1})"
                value = (
                    self.gradient if is_gradient else self.value(parsed(right), names)
                )
                self.assign(parsed(left), value, names)

    def _loop(self, head, body, names):
        if over := re.fullmatch(
            r" *\\text\{each dimension \} (.*) \\text\{ of \} \\theta *", head
        ):
            index, count = over[1], len(self.shape)
        else:
            index, last = head.split(r"= 0, \ldots,")
            count = math.floor(self.value(parsed(last), names)) + 1
        for round in range(count):
            names[parsed(index)[1:3]] = round
            self.run(body, names)

    def assign(self, target, value, names):
        if target[0] == "tuple":
            for part, each in zip(target[1:], value, strict=True):
                self.assign(part, each, names)
            return
        _, stem, below, _ = target
        if (stem, below[:-2]) in self.families and below[1:]:
            key, place = (stem, (*below[:-2], "t")), int(
                self.value(parsed(below[-2]), names)
            )
            names[key] = (*names[key][:place], value, *names[key][place + 1 :])
            return
        shape = self.shapes.get((stem, below[:-1])) if below[-1:] == ("t",) else None
        fills = shape is not None and (is_single(value) or shape == self.shape)
        names[stem, below] = reference_math.fitted(value, shape) if fills else value

    def _variable(self, stem, below, written, names):
        if stem == self.size_letter and below:
            return apply(
                "item",
                reference_math.Sizes(self.shape),
                self.value(parsed(written), names),
            )
        if stem == rf"\bar{{{self.size_letter}}}":
            return math.prod(self.shape[1:])
        if (stem, below[:-2]) in self.families and below[1:]:
            return names[stem, (*below[:-2], below[-1])][
                int(self.value(parsed(below[-2]), names))
            ]
        return (self.constants | names)[stem, below]

    def value(self, tree, names):
        op, *args = tree
        if op == "constant":
            return args[0]
        if op == "variable":
            return self._variable(*args, names)
        if op == "given":
            return args[0][1:3] in names
        if op == "call":
            return self._call(args[0], args[1:], names)
        if op == "reduce":
            return self._reduce(*args, names)
        if op == "where" and isinstance(
            test := reference_math.truth(self.value(args[0], names)), bool
        ):
            return self.value(args[1 if test else 2], names)
        values = [self.value(arg, names) for arg in args]
        if op != "side by side":
            return apply(op, *values)
        result = None
        for tensor in (x for x in values if not is_single(x)):
            result = tensor if result is None else apply("matmul", result, tensor)
        for number in filter(is_single, values):
            result = number if result is None else apply("mul", number, result)
        return result

    def _reduce(self, op, below, tree, names):
        word = below.replace(" ", "")
        dim = {r"\mathrm{F}": (-1, -2), r"\mathrm{unit}": "unit"}.get(word)
        if word.startswith(r"\mathrm{dim}="):
            dim = self.value(parsed(below.partition("=")[2]), names)
            dim = tuple(map(int, dim)) if isinstance(dim, tuple) else int(dim)
        return reference_math.reduce(op, self.value(tree, names), dim, len(self.shape))

    def _call(self, name, trees, names):
        if (
            trees
            and trees[0][1:3] == THETA
            and name in ("shape", "ndim", "numel", "machine_eps")
        ):
            return reference_math.FACTS[name](torch.empty(self.shape), torch.float64)
        if name == "reduced_shape":
            return apply(name, self.shape, self.value(trees[1], names))
        args = [self.value(tree, names) for tree in trees]
        if name in self.functions:
            parameters, body = self.functions[name]
            try:
                self.run(
                    body, {p[1:3]: x for p, x in zip(parameters, args, strict=True)}
                )
            except Returned as result:
                return result.args[0]
            raise AssertionError(f"{name} returns nothing")
        if name in ("bfloat16", "float16", "float32", "float64"):
            return args[0]
        if name in ("max", "min"):
            while args[2:]:
                args[:2] = [apply(name.title(), *args[:2])]
            return apply(name.title(), *args)
        if name in ("rand", "randn"):
            return drawn(name, args[0], SEED, 0, 0, (*args, self.step_count)[1])
        if name == "numel":
            return 1 if is_single(args[0]) else math.prod(self.shape)
        if name in ("mat", "unmat"):
            return apply(
                "reshape",
                args[0],
                self.shape if name == "unmat" else (self.shape[0], -1),
            )
        usual = {("fold", 2): self.shape, ("triu", 1): 0, ("solve", 2): False}
        args += [usual[name, len(args)]] if (name, len(args)) in usual else []
        return apply({"arctan": "atan"}.get(name, name), *args)
