"""`Model`: class names, a view, a backbone, a method and a ledger; and its saved form."""

from cambium.model.core import Model
from cambium.model.loading import load
from cambium.model.outcomes import Prediction, Removal, Update

__all__ = ["Model", "Prediction", "Removal", "Update", "load"]
