"""Lets vLLM's CPU build start on a multimodal model. Python runs this file as the server's process starts.

The build has no torchvision, which vLLM imports for such a model even if it is to serve only text.
"""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        # transformers first asks whether there is a torchvision, and must hear that there is none.
        if name.partition(".")[0] == "torchvision" and sys._getframe(2).f_code.co_name != "find_spec":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name, __version__="0")

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
