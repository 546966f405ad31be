"""The folder of `fnets bundle`, and the backend that runs it with IREE."""

from fnets.runtime.bundles.backend import IreeBackend
from fnets.runtime.bundles.folder import (
    WEIGHTS_FILE,
    backend_for,
    is_bundle,
    load_bundle,
    program_file,
    write_description,
)
from fnets.runtime.bundles.processors import PROCESSORS, choose_processors
from fnets.runtime.bundles.programs import ENTRY, WEIGHTS_SCOPE, Shape, iree_runtime
