"""Lets the tests import PyPI's torchvision beside a CPU-only torch. The video processors need it.

That torchvision is built for CUDA, so its compiled operators do not load, and its import fails where it registers
their shapes. The processors use none of them, so the tests' processes skip that one module. Since every other
program would still fail, and transformers imports torchvision wherever it finds one, `scripts/install.sh` keeps it
out of site-packages. An environment with a torchvision of its own is left alone.

pytest loads this as a plugin, before transformers is imported. Child processes load it through `sitecustomize.py`.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

PACKAGES = Path(sys.prefix, "test-packages")
HERE = str(Path(__file__).parent)

if PACKAGES.is_dir() and not find_spec("torchvision"):
    sys.path.append(str(PACKAGES))
    sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [HERE, os.environ.get("PYTHONPATH")]))
