"""Tells from a reward's parameter names how to call it, and refuses one that expects something else."""

import inspect
from contextlib import suppress
from enum import Enum
from inspect import Parameter, Signature
from typing import Any

from lockstep.rl.errors import UserError


class Form(Enum):
    SAMPLE = "(sample), or any other single name: it gets one sample, with .response, .label and .metadata"
    MILES = "(args, sample): it gets Miles' arguments"


FOREIGN_NAMES = {  # a parameter's name: the form that it belongs to
    "samples": "a reward of a whole group",
    "completions": "a reward for TRL",
    "prompts": "a reward for TRL",
    "data_source": "a reward for verl",
    "solution_str": "a reward for verl",
}
# Beside another parameter, these names ask for a piece of the sample.
PIECE_NAMES = {
    *"prompt question query messages response completion output generation prediction pred text solution".split(),
    *"label answer ground_truth gt gold reference ref target truth expected metadata extra_info".split(),
}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)


def form_of(function: Any, name: str, allowed: tuple[Form, ...] = tuple(Form)) -> Form:
    """The form of a reward. Any that is not allowed is a UserError, which calls the reward `name`."""
    signature = _signature(function)
    if signature is None:
        problem = "is not a function with named parameters"
    elif (form := _match(signature)) in allowed:
        return form
    else:
        problem = f"takes ({', '.join(map(_shown, signature.parameters.values()))})"
        if foreign := next((FOREIGN_NAMES[each] for each in signature.parameters if each in FOREIGN_NAMES), None):
            problem += f", as {foreign} does, which Lockstep does not call"
    forms = "".join(f"\n  {form.value}" for form in allowed)
    further = "Further parameters need defaults, and then the sample's must be named `sample`."
    raise UserError(f"{name} {problem}. It must be a function of:{forms}\n{further}")


def _signature(function: Any) -> Signature | None:
    """A decorator's own signature, unless it only passes its arguments on."""
    if inspect.isclass(function):
        return None
    with suppress(TypeError, ValueError):
        outer = inspect.signature(function, follow_wrapped=False)
        if all(parameter.kind is not Parameter.VAR_POSITIONAL for parameter in outer.parameters.values()):
            return outer
    with suppress(TypeError, ValueError):
        return inspect.signature(function)
    return None


def _match(signature: Signature) -> Form | None:
    parameters = list(signature.parameters.values())
    names = [parameter.name.strip("_") for parameter in parameters if parameter.kind in POSITIONAL]
    if len(names) > 1 and _is_miles_pair(names[0], names[1]):
        return Form.MILES if _can_take(signature, 2) else None
    if _can_take(signature, 1) and _wants_a_sample(parameters[0], parameters[1:]):
        return Form.SAMPLE
    return None


def _is_miles_pair(first: str, second: str) -> bool:
    """`args` may be `_` where it is not used, and after `args` the sample may have another name."""
    if second == "sample":
        return first in ("args", "")
    return first == "args" and second not in FOREIGN_NAMES and not _names_a_piece(second)


def _wants_a_sample(first: Parameter, others: list[Parameter]) -> bool:
    """Whether a function that can be called with one argument is content with a sample alone."""
    if first.name == "sample":
        return True
    if first.name in FOREIGN_NAMES or _expects_text_or_list(first):
        return False
    if others and _names_a_piece(first.name):
        return False
    unfilled = [other.name for other in others if _has_empty_default(other)]
    if first.name == "s":
        return not any(map(_names_a_piece, unfilled))
    return not unfilled


def _names_a_piece(name: str) -> bool:
    return name.removesuffix("s") in PIECE_NAMES or name in PIECE_NAMES


def _has_empty_default(parameter: Parameter) -> bool:
    """Whether its default only stands in for a value that the caller should give, as in `label=None`."""
    return parameter.default is None or (isinstance(parameter.default, str) and not parameter.default)


def _expects_text_or_list(parameter: Parameter) -> bool:
    return _annotation(parameter).partition("[")[0] in ("str", "list", "List", "Sequence")


def _annotation(parameter: Parameter) -> str:
    annotation = parameter.annotation
    return annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")


def _can_take(signature: Signature, num_arguments: int) -> bool:
    try:
        signature.bind(*[None] * num_arguments)
    except TypeError:
        return False
    return True


def _shown(parameter: Parameter) -> str:
    """A parameter as it was written, but for its default, which may be a secret."""
    text = str(parameter.replace(default=Parameter.empty))
    return text if parameter.default is Parameter.empty else f"{text}=..."
