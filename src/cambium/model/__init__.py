"""`Model`: class names, a view, a backbone and a method; and its saved form."""

from cambium.model.core import Model, Prediction, Update
from cambium.model.loading import load

__all__ = ["Model", "Prediction", "Update", "load"]
