"""Options that mean the same on every verb."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write the result as one web page.")]
Force = Annotated[
    bool, Option("--force", help="Replace files that were not made from the same source, or were edited.")
]
Images = Annotated[Path | None, Option("--images", help="Real images: a folder, a list file or one image.")]
Data = Annotated[Path | None, Option("--data", help="A labelled data set.")]
Split = Annotated[str | None, Option("--split", help="The part of the data set to use, such as val.")]
Precision = Annotated[
    Literal["fp32", "fp16", "int8"] | None, Option("--precision", help="Default: the model's own precision.")
]
EngineName = Annotated[
    Literal["native", "reference", "torch", "cuda"],
    Option("--engine", help="native is the compiled C; reference is ONNX Runtime; torch is PyTorch; cuda is a GPU."),
]
CudaGraph = Annotated[
    bool | None,
    Option("--cuda-graph/--no-cuda-graph", help="For --engine cuda. Default: on, unless a cfg has use_cuda_graph=0."),
]
Target = Annotated[str, Option("--target", help="The CPU to compile for; `netkiln targets` lists them.")]
Threads = Annotated[int, Option("--threads", min=1, max=64, help="Threads to run the network on.")]
Score = Annotated[float | None, Option("--score", min=0, max=1, help="The lowest score that a box may have.")]
Iou = Annotated[float | None, Option("--iou", min=0, max=1, help="The overlap at which one box suppresses another.")]
MaxBoxes = Annotated[int | None, Option("--max-boxes", min=1, help="The most boxes per image.")]
