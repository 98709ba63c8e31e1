"""What MLflow loads a registered version with. It needs neither torch nor a pickle."""

from functools import lru_cache

import pandas

from pcb_models.errors import InputError
from pcb_models.inspection.inspector import Inspector, Result


class Served:
    def __init__(self, bundle: str) -> None:
        self.inspector = Inspector(bundle)
        self.golden = lru_cache(1)(self.inspector.golden)

    def predict(self, model_input: pandas.DataFrame) -> pandas.DataFrame:
        """A row holds the content of an `image` file and of its `reference`."""
        rows = model_input.to_dict("records")
        return pandas.DataFrame([self._inspect(**row).as_json() for row in rows], dtype=object)

    def _inspect(self, image: object, reference: object = None) -> Result:
        if not isinstance(image, bytes):  # text would be taken for a path on the server
            return self.inspector.undecided("image must be the content of a file")
        try:
            golden = self.golden(reference) if isinstance(reference, bytes) else None
        except InputError as error:
            return self.inspector.undecided(str(error))
        return self.inspector.inspect(image, golden)


def _load_pyfunc(bundle: str) -> Served:
    return Served(bundle)
