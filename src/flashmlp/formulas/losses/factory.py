"""Create a loss from what a user passes as `loss`."""

from collections.abc import Callable
from dataclasses import replace

from flashmlp.errors import FlashMLPError, FormulaError, look_up_option
from flashmlp.formulas.losses.base import LOSSES, Loss
from flashmlp.formulas.losses.custom import CustomLoss
from flashmlp.public import mark_public
from flashmlp.symbolic import Formula, Operand, Value, trace_function

type LossLike = str | Loss | Callable[[Value, Value], Operand]


@mark_public
def output(loss: LossLike, **settings: float) -> Loss:
    """Return a loss with its link, by name or from a function loss(prediction, target) of one element.

    `output("quantile", quantile=0.9)`, `output("huber", delta=2)` and `output("mixture", components=5)`
    set a loss's own settings.
    """
    if callable(loss):
        loss = _trace_loss(loss)
    elif not isinstance(loss, Loss):
        loss = look_up_option("loss", loss, LOSSES)()
    if not settings:
        return loss
    for key in settings.keys() - loss.settings.keys():
        raise FlashMLPError(f"The loss {loss.name} has no setting {key!r}.")
    return replace(loss, **settings)


def _trace_loss(function: Callable[[Value, Value], Operand]) -> CustomLoss:
    formula = function if isinstance(function, Formula) else trace_function(function, 2)
    if ("input", 0) not in formula.nodes:
        raise FormulaError("The loss ignores its first argument; write it as loss(prediction, target).")
    return CustomLoss(formula)
