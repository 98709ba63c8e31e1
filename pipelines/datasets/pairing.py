"""Which files are references, and whose."""

import re
from collections import Counter
from pathlib import Path

from pcb_models.errors import InputError
from pcb_models.inspection.references import References, is_reference, is_twin
from pipelines.datasets.folder import Folder
from pipelines.datasets.model import Dataset, Image

Pattern = tuple[re.Pattern[str], str]  # found in an image's path; then its reference's name


def pair_references(folder: Folder, dataset: Dataset, pattern: Pattern | None) -> None:
    """Also reports the images that are neither labelled nor references."""
    used = {image.file for image in dataset.images}
    others = {name: file for file in folder.images if (name := folder.relative(file)) not in used}
    golden = {name for name in others if is_reference(Path(name))}
    references = References(others[name] for name in sorted(golden))
    for image in dataset.images:
        with dataset.problems.noting("bad-reference"):
            if pattern:
                image.reference = _by_pattern(folder, image, pattern)
            elif not image.reference and (found := references.find(folder.root / image.file)):
                image.reference = folder.relative(found)
    # A reference that serves several images is the picture of their board.
    uses = Counter(image.reference for image in dataset.images if image.reference)
    for image in dataset.images:
        if image.reference and uses[image.reference] > 1 and not is_twin(Path(image.reference)):
            image.board = image.board or image.reference
    dataset.unlabelled = sorted(others.keys() - golden - uses.keys())


def _by_pattern(folder: Folder, image: Image, pattern: Pattern) -> str:
    path = folder.root / image.file
    if not (match := pattern[0].search(image.file)):
        raise InputError(f"{path}: data.reference_pattern does not match it")
    try:
        name = match.expand(pattern[1])
    except (re.error, IndexError) as error:
        raise InputError(f"params.yaml: data.reference_pattern: {error}") from None
    if (
        not folder.candidates(name)
        or (found := folder.image(name, folder.root / "-")) == image.file
    ):
        raise InputError(f"{path}: data.reference_pattern gives {name}, which is no other image")
    return found
