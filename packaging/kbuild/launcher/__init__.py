"""The one launcher that every compile and link of a build passes through."""

from kbuild.launcher.session import Launcher, launching

__all__ = ["Launcher", "launching"]
