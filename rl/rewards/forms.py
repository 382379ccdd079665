"""Tells from a reward's parameter names how to call it, and refuses one that expects something else."""

import inspect
import re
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
OUR_MODULE = re.compile(r"lockstep\.[\w.]+\.")  # users know our classes by their public names
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)


def form_of(function: Any, name: str, allowed: tuple[Form, ...] = tuple(Form)) -> Form:
    """The form of a reward. Any that is not allowed is a UserError, which calls the reward `name`."""
    signature = _signature(function)
    if signature is None:
        problem = "is not a function with named parameters"
    else:
        form = _match(signature)
        if form is not None and form in allowed:
            return form
        problem = f"takes ({', '.join(map(_shown, signature.parameters.values()))})"
        foreign_forms = [FOREIGN_NAMES[parameter] for parameter in signature.parameters if parameter in FOREIGN_NAMES]
        if foreign_forms:
            problem += f", as {foreign_forms[0]} does, which Lockstep does not call"
    forms = "".join(f"\n  {form.value}" for form in allowed)
    further = "Further parameters need defaults, and then the sample's must be named `sample`."
    raise UserError(f"{name} {problem}. It must be a function of:{forms}\n{further}")


def _signature(function: Any) -> Signature | None:
    """The function's signature. For a decorated one that is the wrapper's, unless it only passes its arguments on."""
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
    """Whether two names are Miles' `(args, sample)`. An unused `args` may be `_`, or the sample have another name."""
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
        signature.bind(*range(num_arguments))
    except TypeError:
        return False
    return True


def _shown(parameter: Parameter) -> str:
    """A parameter as it was written, but for its default, which may be a secret."""
    text = str(parameter.replace(default=Parameter.empty))
    text = OUR_MODULE.sub("lockstep.", text)
    return text if parameter.default is Parameter.empty else f"{text}=..."
