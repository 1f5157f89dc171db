"""A model as one ONNX file: from an image's pixels to a name."""

import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cambium.data.objects import read_unlabelled
from cambium.errors import CambiumError, needs_extra
from cambium.model.model import Model
from cambium.store.files import write_atomically

with needs_extra("Exporting", "onnx"):
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401  torch's exporter needs it

    from cambium.service.onnx_view import view_graph

OPSET = 18  # the first whose Resize antialiases
MAX_BYTES = 2**31 - 2**24  # of one protocol buffer
OUTPUTS = ["index", "confidence", "unknown", "probabilities"]
TOLERANCE = 0.02  # on a probability; a few pixels round the other way


def export(
    model: Model,
    file: str | os.PathLike[str],
    *,
    unknown: float | None = None,
    overwrite: bool = False,
) -> float | None:
    """Write a model as one ONNX file, once ONNX Runtime agrees with it on a test image.

    Args:
        model: The model.
        file: The file to write.
        unknown: The false-rejection rate of its output `unknown`; by default as in `predict`.
        overwrite: Replace a file of that name.

    Returns:
        The rate that the file has, or None if the model is not calibrated.

    Example:
        ```python
        cambium.export(model, "till.onnx")
        ```
    """
    path = Path(file)
    if path.is_dir() or (path.exists() and not overwrite):
        raise CambiumError(
            f"{path} exists. Choose another name, or replace a file with --overwrite."
        )
    if not model.classes:
        raise CambiumError("The model has not learnt any class yet.")
    if unknown is None:
        unknown = model.calibration.default_rate
    threshold = -np.inf if unknown is None else model.calibration.threshold(unknown)
    view = model.engine.view
    net = _ExportedNet(model, threshold).eval()
    preparing = view_graph(view)
    if sum(tensor.nbytes for tensor in net.state_dict().values()) > MAX_BYTES:
        raise CambiumError("The model is larger than the 2 GB that one ONNX file can hold.")
    coarse = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
    image = Image.fromarray(coarse).resize((3 * view.resize + 1, 2 * view.resize))
    pixels = model.engine.batch(read_unlabelled(image).with_view(view)).pixels
    with torch.no_grad():
        expected = net(pixels)[-1].cpu().numpy()  # this also derives the head before it is traced
        exported = _traced(net, pixels.contiguous(), model.method.name)
    _strip_notes(exported)
    _complete(exported, preparing, model.classes)
    properties = {"classes": json.dumps(model.classes), "false_rejections": json.dumps(unknown)}
    onnx.helper.set_model_props(exported, properties)
    content = exported.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (probabilities,) = session.run(["probabilities"], {"image": np.array(image)})
    if not np.abs(probabilities - expected).max() <= TOLERANCE:
        raise CambiumError("ONNX Runtime does not give the model's answer, so nothing was written.")
    write_atomically(path, content)
    return unknown


class _ExportedNet(nn.Module):
    """The net that is traced: from one image's normalised pixels to `OUTPUTS`."""

    def __init__(self, model: Model, threshold: float) -> None:
        super().__init__()
        self.method, self.net = model.method, model.engine.backbone.net
        self.calibration, self.threshold = model.calibration, threshold

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        scores = self.method.from_pixels(pixels).prediction
        probabilities = self.calibration.probabilities(scores)[0]
        return scores[0].argmax(), probabilities.max(), scores.max() < self.threshold, probabilities


def _traced(net: nn.Module, pixels: Tensor, method: str) -> Any:
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)  # it lists the optional packages that it did not find
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                net,
                (pixels,),
                input_names=["pixels"],
                output_names=OUTPUTS,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CambiumError(f"{method} on this backbone cannot be exported: {cause}") from error
    finally:
        exporter.setLevel(level)
    assert program is not None
    return program.model_proto


def _strip_notes(message: Any) -> None:
    """Clear all notes and docstrings, which hold stack traces with this machine's paths."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):  # a list of messages
                for part in value:
                    _strip_notes(part)
            elif message.HasField(field.name):
                _strip_notes(value)


def _complete(exported: Any, preparing: Any, classes: list[str]) -> None:
    """Put the view before the net, and the class names after it."""
    graph, helper, text = exported.graph, onnx.helper, onnx.TensorProto.STRING
    for position, node in enumerate(preparing.node):
        graph.node.insert(position, node)
    graph.initializer.extend(preparing.initializer)
    graph.input[0].CopyFrom(preparing.input[0])
    encoded = [name.encode(errors="backslashreplace") for name in classes]
    graph.initializer.add(name="names", data_type=text, dims=[len(classes)], string_data=encoded)
    graph.node.append(helper.make_node("Gather", ["names", OUTPUTS[0]], ["label"]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("label", text, []))
