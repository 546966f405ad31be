"""From an exception to what a client and the log are told. Neither gets a value of the request, or a path."""

import sys
import traceback

from fnets._serving.limits import Refusal
from fnets.runtime import HostModel, Prompts, TooManyTokens, is_refusal

_USUAL_NAMES = ("text", *Prompts.ALWAYS_KNOWN)


def log(message: str) -> None:
    print(f"fnets: {message}", file=sys.stderr, flush=True)


def own_names(model: HostModel) -> frozenset[str]:
    """The names that a message may quote, since they are the model's."""
    names = {*model.inputs, *model.columns.text, *model.labels, *_USUAL_NAMES}
    for one in model.inputs.values():
        if hasattr(one, "prompts"):
            names.update(one.prompts.texts)
    return frozenset(names)


def fault_of(error: BaseException) -> Refusal:
    """For an error that is the server's. Its message may hold anything, so the log has only its type and its place."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in frames]
    log(f"error: {type(error).__name__} in {' > '.join(places)}")
    return Refusal(500, f"The server failed, with {type(error).__name__}. Its log says where.")


def refusal_of(error: Exception, *, is_reading: bool = False) -> Refusal:
    """While the server `is_reading` a request's examples, any error of type or value is the request's."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, TooManyTokens):
        return Refusal(413, str(error))
    if is_refusal(error):
        return Refusal(400, str(error))
    if is_reading and isinstance(error, ValueError | TypeError | LookupError | ArithmeticError | RecursionError):
        return Refusal(400, "An example is not of the form that this model reads. GET /health lists its inputs.")
    return fault_of(error)
