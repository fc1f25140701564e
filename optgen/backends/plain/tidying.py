"""Removes the copies from name to name that lowering leaves, and places the comments.

No operation changes here, so the results keep their bits.
"""

import dataclasses
import re

from optgen.ir import build
from optgen.ir.algorithm import Algorithm, leaves
from optgen.ir.nodes import (
    TRUE,
    Kind,
    Node,
    Type,
    make,
    postorder,
    tensor_args,
    transform,
    variables,
)
from optgen.ir.statements import (
    Body,
    Branch,
    Let,
    Note,
    Step,
    live_after_each,
    targets,
)
from optgen.language.printing import display_name

MAXIMIZE = make("option", attr="maximize", type=Type.BOOL)
_CONVERSIONS = ("whole", "cast", "reshape")
_MERE_COPY = re.compile(r"\w+ = \w+(\[\d+\])?")


def tidied(algorithm: Algorithm) -> Body:
    steps = list(algorithm.body)
    grad = algorithm.grad
    if (
        steps
        and isinstance(steps[0], Branch)
        and "grad_factor" in leaves(steps[0].test)
    ):
        steps[0] = Branch(MAXIMIZE, (Let(grad, build.elementwise("neg", grad)),), ())
    return _tidied(tuple(steps), frozenset(algorithm.results))


def reads(body: Body) -> set[Node]:
    found: set[Node] = set()
    for step in body:
        if isinstance(step, Let):
            found.update(variables(step.value))
        elif isinstance(step, Branch):
            found |= reads(step.then + step.otherwise)
    return found


def remarks(comments: tuple[str, ...]) -> list[Step]:
    return [Note("", text, TRUE, TRUE, TRUE) for text in comments]


def _is_made_up(variable: Node) -> bool:
    """Whether the compiler or a helper named it, rather than the spec's own body."""
    return "#" in variable.attr[0] or "." in variable.attr[0]


def _is_held(variable: Node) -> bool:
    """Whether it holds a part of an equation, and is no equation's own target."""
    return "#" in variable.attr[0] and "." not in variable.attr[0]


def _tidied(body: Body, live: frozenset[Node]) -> Body:
    steps = list(map(_as_expression, _comments_first(body)))
    for remove in (_named_at_source, _used_in_place, _named_at_source, _transposed):
        index = 0
        after = live_after_each(tuple(steps), live)
        while index < len(steps):
            if shorter := remove(steps, after, index):
                steps, index = shorter, max(index - 1, 0)
                after = live_after_each(tuple(steps), live)
            else:
                index += 1
    after = live_after_each(tuple(steps), live)
    return tuple(
        (
            Branch(step.test, _tidied(step.then, rest), _tidied(step.otherwise, rest))
            if isinstance(step, Branch)
            else step
        )
        for step, rest in zip(steps, after, strict=True)
    )


def _as_expression(step: Step) -> Step:
    """A choice between two scalars or matrices as the `a if test else b` that it was."""
    if not isinstance(step, Branch) or len(step.then) != 1 or len(step.otherwise) != 1:
        return step
    a, b = step.then[0], step.otherwise[0]
    if not (isinstance(a, Let) and isinstance(b, Let) and _is_preparation(step)):
        return step
    target = a.target
    kinds = {node.kind for node in postorder([a.value, b.value], tensor_args)}
    if target is not b.target or Kind.PARAM in kinds or target.type is Type.RAW:
        return step
    value = make(
        "where", step.test, a.value, b.value, kind=target.kind, type=target.type
    )
    return Let(target, value)


def _comments_first(body: Body) -> list[Step]:
    """Puts each equation above the first of the steps that compute it."""
    steps: list[Step] = []
    for step in body:
        place = len(steps)
        while place and _is_preparation(steps[place - 1]):
            place -= 1
        if isinstance(step, Let) and step.comments and place < len(steps):
            steps[place:place] = remarks(_telling(step))
            step = dataclasses.replace(step, comments=())
        steps.append(step)
    return steps


def _is_preparation(step: Step) -> bool:
    if isinstance(step, Branch):
        return all(map(_is_preparation, step.then + step.otherwise))
    if not isinstance(step, Let) or step.comments:
        return False
    return _is_held(step.target) and not step.target.attr[0].startswith("test#")


def _telling(let: Let) -> tuple[str, ...]:
    """The comments, without one that only hands a value into or out of a helper."""
    plumbing = let.value.op == "var" and any(map(_is_made_up, (let.target, let.value)))
    return tuple(c for c in let.comments if not (plumbing and _MERE_COPY.fullmatch(c)))


def _substituted(step: Step, old: Node, new: Node) -> Step:
    if isinstance(step, Branch):
        then, otherwise = (
            tuple(_substituted(inner, old, new) for inner in arm)
            for arm in (step.then, step.otherwise)
        )
        return Branch(step.test, then, otherwise)
    if not isinstance(step, Let) or old not in variables(step.value):
        return step
    value = transform(step.value, lambda node: new if node is old else node)
    return dataclasses.replace(step, value=value)


def _reworded(step: Step, old: Node, new: Node) -> Step:
    """`step`, with `new` where its comments name `old`, which the code no longer has."""
    before, now = (display_name(variable.attr[0]) for variable in (old, new))
    word = re.compile(rf"(?<![\w.'\"]){re.escape(before)}(?![\w('\"=])")
    if isinstance(step, Note):
        return dataclasses.replace(step, equation=word.sub(now, step.equation))
    if isinstance(step, Let):
        comments = tuple(word.sub(now, comment) for comment in step.comments)
        return dataclasses.replace(step, comments=comments)
    return step


def _with_target(text: str, old: Node, new: Node) -> str:
    before, now = (f"{display_name(v.attr[0])} = " for v in (old, new))
    return now + text.removeprefix(before) if text.startswith(before) else text


def _retargeted(step: Step, old: Node, new: Node) -> Step | None:
    """`step`, setting `new` where it ends by setting `old`; None if it does not."""
    if isinstance(step, Let) and step.target is old:
        comments = tuple(_with_target(c, old, new) for c in step.comments)
        return dataclasses.replace(step, target=new, comments=comments)
    if not isinstance(step, Branch) or not step.then or not step.otherwise:
        return None
    a, b = (_retargeted(arm[-1], old, new) for arm in (step.then, step.otherwise))
    if a is None or b is None:
        return None
    return Branch(step.test, (*step.then[:-1], a), (*step.otherwise[:-1], b))


def _named_at_source(
    steps: list[Step], after: list[frozenset[Node]], index: int
) -> list[Step] | None:
    """`a = ...; b = a` as `b = ...`."""
    copy = steps[index]
    if not isinstance(copy, Let) or copy.value.op != "var":
        return None
    old, new = copy.value, copy.target
    if old is new:
        return [*steps[:index], *remarks(_telling(copy)), *steps[index + 1 :]]
    if not _is_made_up(old) or old in after[index] or old.kind is not new.kind:
        return None
    for place in range(index - 1, -1, -1):
        if old in targets((steps[place],)):
            source = _retargeted(steps[place], old, new)
            if source is None:
                return None
            between = [
                _reworded(_substituted(step, old, new), old, new)
                for step in steps[place + 1 : index]
            ]
            head, above = steps[:place], place - 1
            while above > 0 and _is_preparation(head[above]):
                above -= 1
            if head and isinstance(note := head[above], Note):
                text = _with_target(note.equation, old, new)
                head[above] = dataclasses.replace(note, equation=text)
            head += [*remarks(_telling(copy)), source]
            return [*head, *between, *steps[index + 1 :]]
        if new in reads((steps[place],)) | targets((steps[place],)):
            break
    return None


def _used_in_place(
    steps: list[Step], after: list[frozenset[Node]], index: int
) -> list[Step] | None:
    """`a = b; c = f(a)` as `c = f(b)`, for a copy or for a part of an equation."""
    let = steps[index]
    if not isinstance(let, Let):
        return None
    # A name that a later arm makes a matrix is converted at the end of this one.
    whole = make("whole", let.target, kind=Kind.SHAPED)
    converted = isinstance(steps[-1], Let) and steps[-1].value is whole
    converted = converted and index == len(steps) - 2
    if not (converted or _is_made_up(let.target)):
        return None
    several = let.target.type is Type.RAW
    chosen = let.value.op == "where" and let.target.kind is Kind.SCALAR
    chosen = chosen and let.target.attr[0].startswith("choice#")
    if let.value.op not in ("var", "result") and not (several or chosen):
        return None
    if let.value.op == "result" and let.value.args[0].op == "loop":
        return None  # The loop carries its value under this name.
    sources = set(variables(let.value))
    for place in range(index + 1, len(steps)):
        user = steps[place]
        if let.target in reads((user,)):
            if not isinstance(user, Let):
                return None
            last = user.target is let.target or let.target not in after[place]
            # Beside other tensors like the parameter, a new name could match another rewrite.
            apart = let.target.kind < Kind.PARAM or user.value.op in _CONVERSIONS
            direct = user.value.op == "result" or not several
            if not (last and apart and direct):
                return None
            changed = _substituted(user, let.target, let.value)
            kept = [*steps[:index], *remarks(_telling(let)), *steps[index + 1 : place]]
            return [*kept, changed, *steps[place + 1 :]]
        if targets((user,)) & {let.target, *sources}:
            break
    return None


def _transposed(
    steps: list[Step], after: list[frozenset[Node]], index: int
) -> list[Step] | None:
    """Repeats a transpose where it is used, as it is only a view."""
    let, rest = steps[index], tuple(steps[index + 1 :])
    if (
        not isinstance(let, Let)
        or not _is_held(let.target)
        or let.value.op != "transpose"
    ):
        return None
    source = let.value.args[0]
    if (
        source.op != "var"
        or targets(rest) & {source, let.target}
        or let.target in after[-1]
    ):
        return None
    repeated = [_substituted(step, let.target, let.value) for step in rest]
    return [*steps[:index], *remarks(let.comments), *repeated]
