import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import digits, learnt, noise, renamed

import cambium
from cambium import CambiumError, View
from cambium.data.objects import read_unlabelled
from cambium.engine.batches import decode_batch
from cambium.service.onnx_view import view_graph


@pytest.mark.parametrize("shape", [(90, 61), (7, 9), (33, 700), (20, 20)])
@pytest.mark.parametrize(
    "changes",
    [
        *({}, {"interpolation": "bilinear"}, {"interpolation": "nearest"}),
        *({"squash": True}, {"grey": True, "border": 2}),
    ],
)
def test_the_view_in_onnx_gives_pillows_pixels(shape, changes, capfd):
    view = View(size=16, resize=21, mean=(0.4, 0.5, 0.6), std=(0.5, 1, 1), **changes)
    opsets = [onnx.helper.make_opsetid("", 18)]
    graph = onnx.helper.make_model(view_graph(view), opset_imports=opsets, ir_version=10)
    image = noise(shape=(*shape, 3))
    (found,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"image": image})
    expected = view.normalise(decode_batch(read_unlabelled(image).with_view(view)))
    differences = np.abs(found - expected.numpy()) * 255
    assert differences.mean() < 0.1
    assert differences.max() < 2.01 or view.interpolation == "nearest"
    assert "Removing initializer" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "lda", "backbone": "resnet18.a1_in1k", "whole_frame": True},
        {"method": "dualprompt", "settings": {"epochs": 1}},
        {
            "method": "derpp",
            "backbone": "scratch:mlp-32",
            "image_size": 8,
            "plan": (2, 5),
            "settings": {"epochs": 30, "lr": 0.2},
        },
    ],
)
def test_onnx_runtime_alone_gives_the_same_answers(options, tmp_path):
    names = ("zéro", "one", "二")
    model = learnt(renamed(digits(range(3)), *names), **options)
    cambium.calibrate(model, renamed(digits(range(3), slice(10, 15)), *names))
    assert cambium.export(model, tmp_path / "m.onnx", unknown=0.3) == 0.3
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    images = [source.open().resize((50, 37)) for source in digits(range(5), slice(20, 23)).sources]
    expected = model.predict(images, unknown=0.3)
    assert {p.label is None for p in expected} == {True, False}
    for image, ours in zip(images, expected, strict=True):
        label, confidence, unknown, _ = session.run(None, {"image": np.array(image)})
        assert (label.item(), unknown) == (ours.top[0][0], ours.label is None)
        assert confidence == pytest.approx(ours.confidence, abs=0.02)
    assert cambium.__path__[0].encode() not in (tmp_path / "m.onnx").read_bytes()
    with pytest.raises(CambiumError, match="exists"):
        cambium.export(model, tmp_path / "m.onnx")
