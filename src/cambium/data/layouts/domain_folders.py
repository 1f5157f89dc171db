"""A folder for each domain, each of which is in one of the other layouts."""

from cambium.data.layouts import read_folder
from cambium.data.layouts.base import Choices, Reading, tidy_labels
from cambium.data.layouts.label_tables import held_out_paths
from cambium.data.layouts.table_files import find_sheets
from cambium.data.layouts.tree import FolderTree, split_roots, unwrapped
from cambium.data.listing import Folder
from cambium.data.names import DOMAIN_SEPARATOR
from cambium.data.splits import Split, tested_split
from cambium.errors import CambiumError, counted, some

DOMAIN_ADVICE = "Domains are laid out as <domain>/<class>/<image>."


def read_domains(top: Folder, choices: Choices) -> Reading:
    """Read each domain, and name its classes `domain/class`. Splits lie above or below them."""
    root = unwrapped(top)
    parents: dict[Split, Folder] = split_roots(root) or {"train": root}
    folders = {each: split for split, parent in parents.items() for each in parent.image_folders}
    if not folders:
        raise CambiumError(f"{root} has no folders with images. {DOMAIN_ADVICE}")
    # Tables beside the domains, as DomainNet has them, may mark test images.
    sheets, _ = find_sheets(FolderTree(top), choices)
    held_out = held_out_paths(sheets.values())
    joined = Reading("", ("path_column", "split_column") if sheets else (), has_domains=True)
    layouts = set()
    untested = []
    for folder, outer_split in folders.items():
        try:
            reading = read_folder(folder, choices)
        except CambiumError as error:
            raise CambiumError(f"{error}\n{DOMAIN_ADVICE}") from None
        reading.hold_out(held_out)
        tidy_labels(reading, choices)
        _add_domain(joined, folder.name, reading, outer_split)
        layouts.add(reading.layout)
        if tested_split(reading.splits) is None:
            untested.append(folder.name)
    if len(parents) == 1 and 0 < len(untested) < len(folders):
        raise CambiumError(f"In {root}, some domains have test images, but not {some(untested)}.")

    domains = sorted({folder.name for folder in folders})
    joined.layout = (
        f"{counted(len(domains), 'domain')} ({some(domains, 4)}) of {some(sorted(layouts), 3)}"
    )
    outside = set(top.all_image_paths()).difference(*map(Folder.all_image_paths, folders))
    joined.leave_out(len(outside), "photo", "outside any domain", sorted(outside))
    return joined


def _add_domain(joined: Reading, domain: str, reading: Reading, outer_split: Split) -> None:
    """Add a domain's examples. `outer_split` is that of the folder above the domain."""
    tested = tested_split(reading.splits)
    for split, examples in reading.splits.items():
        if outer_split != "train":
            target = joined.splits[outer_split]
        else:  # one domain's validation images may stand beside another's test images
            target = joined.splits["test" if split == tested else split]
        target.sources += examples.sources
        target.labels += [domain + DOMAIN_SEPARATOR + label for label in examples.labels]
    joined.noun = reading.noun
    joined.options = {*joined.options, *reading.options}
    joined.left_out += [f"in {domain}, {phrase}" for phrase in reading.left_out]
