import pytest

import cambium
from cambium.engine.trainer import Trainer
from cambium.report import plots


@pytest.mark.parametrize("boundaries", ["given", "withheld"])
def test_an_online_plot_does_not_call_a_logged_value_a_loss(boundaries, monkeypatch, tmp_path):
    def with_logged_value(self, loss, *arguments, **options):
        def wrapped(batch):
            output = loss(batch)
            terms = getattr(output, "terms", output)
            return cambium.LossOutput(terms, {"margin": -1.0}, getattr(output, "outputs", {}))

        return gradients(self, wrapped, *arguments, **options)

    gradients = Trainer.gradients
    monkeypatch.setattr(Trainer, "gradients", with_logged_value)
    result = cambium.run(
        method="er",
        data="digits",
        backbone="scratch:mlp-8",
        increment=5,
        train_per_class=5,
        test_per_class=2,
        boundaries=boundaries,
        progress=False,
    )
    figures = []
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: figures.append(figure))
    plots.save_online_plot(result, tmp_path / "online.png")
    panels = {axes.get_ylabel(): axes for axes in figures[0].axes[2:]}
    assert panels.pop("margin").get_ylim()[0] < -1
    assert panels
    assert all(label.startswith("Loss: ") for label in panels)
