"""The tasks. Each name is a folder of tasks/. They stand here, since Cards and the command line must not load those."""

from typing import Literal

# Those that a data set can be labelled for.
LabelledTask = Literal["classify", "segment", "detect", "text", "depth", "image"]
# The last is the first to look for its evidence in a graph.
TaskName = Literal["embed", "pose", LabelledTask, "raw"]
