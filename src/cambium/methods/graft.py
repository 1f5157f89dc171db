"""Our own: new classes grafted onto a trained classifier whose data is gone."""

from cambium.heads.graft import GraftHead
from cambium.methods.base.frozen import FrozenMethod
from cambium.methods.base.registry import register


@register("graft")
class Graft(FrozenMethod):
    """Class means beside the head of a trained classifier; see `cambium learn --from`."""

    head_class = GraftHead
