"""Checks that the installed jaxattn holds its compiled handler, its type marker and every kernel of these sources."""

import importlib
import pathlib
import sys

sources = pathlib.Path(__file__).resolve().parents[1]
package = pathlib.Path(str(importlib.import_module("jaxattn._ffi").__file__)).parent
kernels = [path.relative_to(sources) for path in sources.glob("kernels_*/**/*.*")]
if not kernels:
    sys.exit(f"{sources} holds no kernels")
if missing := [str(path) for path in (pathlib.Path("py.typed"), *kernels) if not (package / path).is_file()]:
    sys.exit(f"{package} lacks {', '.join(missing)}")
print(f"{package} holds the handler, py.typed and {len(kernels)} kernel files")
