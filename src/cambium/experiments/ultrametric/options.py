"""The options of the ultrametric benchmark, with the names and defaults of its authors' flags."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cambium import defaults
from cambium.settings import Settings

MOST_LABELS = 10**8
SequenceType = Literal[
    "ultrametric", "uniform", "ladder_blocks1", "random_blocks1", "ladder_blocks2",
    "random_blocks2", "random_blocks2_2freq",
]  # fmt: skip
Score = Literal["gap", "total", "mean", "aligned-total", "aligned-mean"]


class StreamOptions(Settings):
    """The options of the label sequence. Runs that differ only in these are plotted together."""

    seqtype: SequenceType = "ultrametric"
    """How the labels follow each other."""
    temperature: NonNegativeFloat = 0.4
    """T: a jump over k levels of the tree has the weight exp(-k / T)."""
    T_adaptive: NonNegativeFloat = 0
    """If positive, T is the lowest at which every transition is expected ten times."""
    min_state_visit: NonNegativeInt = 0
    """Extends the walk, and the run, until each label has come this often."""
    split_length: tuple[PositiveInt, ...] = Field((100,), min_length=1, max_length=2)
    """Labels in a block; for random_blocks2_2freq, in a short and in a long one."""
    labels: Path | None = None
    """Your own sequence: a file of class names or numbers."""
    seed: int = Field(defaults.SEED, ge=0, lt=2**31)
    """Decides the data, the labels, the first weights and the shuffles."""


class LearnerOptions(Settings):
    """The options of the data, the net and its training."""

    dataset: str = "CIFAR100"
    """artificial, MNIST, CIFAR10, CIFAR100, or nested folders of images, which are the tree."""
    data_tree_depth: int = Field(3, ge=1, le=12)
    """Levels of the artificial tree."""
    branching: int = Field(2, ge=2, le=1024)
    """Children of each of its nodes."""
    data_flips_rate: float = Field(0.04, ge=0, le=1)
    """The share of its positions in which a child differs from its parent."""
    data_seq_size: int = Field(200, ge=1, le=10**5)
    """Positions in an artificial example."""
    shuffle_classes: bool = True
    """Permute the artificial leaves, so that classes close in time do not look alike."""
    image_size: int | None = Field(None, ge=1, le=512)
    """The side of your own images, by default 32; or of a --backbone's input."""
    nnarchi: Literal["FCL", "CNN", "ResNet"] = "FCL"
    """The net."""
    resnettype: Literal[18, 34, 50, 101, 152] = 50
    """The ResNet's depth."""
    hidden_sizes: tuple[PositiveInt, ...] = Field((20,), max_length=32)
    """The FCL's hidden layers."""
    nonlin: Literal["none", "relu", "leakyrelu", "celu", "tanh"] = "none"
    """What follows each of them."""
    nonlin_logits: bool = False
    """Apply it to the logits too, as the authors' program does."""
    optimizer: Literal["sgd", "adam", "adagrad"] = "sgd"
    """SGD has a momentum of 0.5."""
    lr: PositiveFloat = 0.01
    """The learning rate."""
    batch_sz: PositiveInt = 10
    """Consecutive examples in a step."""
    memory_sz: NonNegativeInt = 0
    """A reservoir, from which each batch gets as many examples again."""
    loss_fn: Literal["cross_entropy", "nll", "mse", "l2", "l1"] = "cross_entropy"
    """nll is the cross-entropy; the others are distances to one-hot targets."""
    ewc: bool = False
    """Hold the weights near where each earlier batch left them."""
    ewc_lambda: NonNegativeFloat = 0
    """The weight of that penalty."""
    gamma: float = Field(0.95, ge=0, le=1)
    """Multiplies the earlier batches' penalties at each step."""
    fisher_n: PositiveInt | None = None
    """Examples of a batch for its Fisher information; by default all."""
    emp_fi: bool = False
    """Take that at the true labels rather than the predicted ones."""
    method: Any = None
    """Profile one of Cambium's methods, or file.py:Class, instead of the plain net."""
    backbone: str | None = None
    """That method's; by default an MLP of the hidden sizes, or the ResNet."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """That method's hyperparameters."""
    seqlength: int = Field(300_000, ge=1, le=MOST_LABELS)
    """Labels in the stream."""
    nbrtest: int = Field(300, ge=1, le=10**4)
    """Evaluations along it."""


class PlotOptions(Settings):
    """The options of `cambium.plot_ultrametric`."""

    score: Score = "gap"
    """What the profile shows. The gap needs no convergence."""
    relative_to: Literal["original", "random_blocks2"] | None = None
    """Divide the profile by the score of that stream."""


class UltrametricOptions(PlotOptions, StreamOptions, LearnerOptions):
    """The options of `cambium.ultrametric`, and the flags of `cambium ultrametric`."""

    blocksz: tuple[NonNegativeInt, ...] = ()
    """The block sizes to shuffle by. 1 is always among them, and 0 is passed over."""
    repeats: int = Field(1, ge=1, le=1000)
    """Runs, with consecutive seeds."""
    out: Path = Path("Results")
    """The folder for results and plots."""
    use_orig: str = ""
    """A finished run's folder, below --out or as a path, to add block sizes to."""
    data_dir: Path | None = None
    """Where MNIST's or CIFAR's files are, or go."""
    skip_unreadable: bool = False
    """Leave out your images that cannot be read."""
    save_um_distances: bool = False
    """Also write every prediction, with its distance from the label at each level."""
    gpu: bool = False
    """Use CUDA."""
    verbose: NonNegativeInt = 0
    """From 1, report every evaluation."""
    progress: bool = True
    """Whether the estimate and the progress are shown."""
    dry_run: bool = False
    """Estimate the cost, and write nothing."""
    savefolder: str = "./"
    """Has no effect, as in the authors' program."""
    proba_transition: float = 0.1
    """Has no effect, as in the authors' program."""
    force_switch: int = 1
    """Has no effect, as in the authors' program."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        faults = {
            "nbrtest is larger than seqlength": self.nbrtest > self.seqlength,
            "the walk needs a temperature above 0": self.walks
            and not (self.temperature or self.T_adaptive),
            "random_blocks2_2freq takes two split lengths, the shorter first": self.seqtype
            == "random_blocks2_2freq"
            and (len(self.split_length) < 2 or self.split_length[0] > self.split_length[1]),
            "ewc needs a --lambda (in Python, ewc_lambda=) above 0": self.ewc
            and not self.ewc_lambda,
            "a backbone and settings need a method": not self.method
            and bool(self.backbone or self.settings),
            "a method has its own loss, and takes no ewc, loss_fn or CNN": bool(self.method)
            and (self.ewc or self.loss_fn != "cross_entropy" or self.nnarchi == "CNN"),
        }
        for fault, applies in faults.items():
            if applies:
                raise ValueError(fault)
        return self

    @property
    def walks(self) -> bool:
        """Whether the labels come from the random walk on the tree."""
        return self.seqtype == "ultrametric" and self.labels is None

    @property
    def sequence(self) -> str:
        """The kind of label sequence: `seqtype`, or "own" for a file of labels."""
        return self.seqtype if self.labels is None else "own"

    @property
    def block_sizes(self) -> list[int]:
        """The block sizes that are run, in ascending order."""
        sizes = set(self.blocksz) - {0}
        return sorted({1, *sizes}) if sizes and self.sequence != "uniform" else []

    def defining(self) -> dict[str, Any]:
        """Return the options that decide the results, without those that the sequence ignores."""
        names = {*StreamOptions.model_fields, *LearnerOptions.model_fields}
        if not self.walks:
            names -= {"temperature", "T_adaptive", "min_state_visit"}
        if "blocks" not in self.sequence:
            names.remove("split_length")
        return self.model_dump(mode="json", include=names, fallback=lambda kind: kind.__name__)
