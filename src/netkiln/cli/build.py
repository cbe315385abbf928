"""`netkiln build`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from netkiln.cli.options import (
    Data,
    Images,
    Json,
    ModelOptions,
    PageOptions,
    Precision,
    PrecisionOptions,
    Split,
    Threads,
    parse_bytes,
    parse_size,
    parse_sizes,
)
from netkiln.packaging import PACKAGES

if TYPE_CHECKING:
    from netkiln.building.sizes import SizeSource
    from netkiln.model import Model


@dataclass(frozen=True)
class CodeOptions:
    """How the C is made."""

    package: Annotated[str, Option(metavar="KIND", help=f"What to ship: {', '.join(PACKAGES)}.")] = "folder"
    target: Annotated[
        str | None,
        Option(help="The CPU to compile for; `netkiln targets` lists them. For a folder, the default is host."),
    ] = None
    platform: Annotated[
        str | None, Option(help="The system for a package's binaries, such as linux-aarch64. Default: this one.")
    ] = None
    threads: Threads = 1
    batch: Annotated[int, Option(min=1, metavar="N", help="The batch size of the C's NAME_run.")] = 1
    optimize: Annotated[
        Literal["speed", "size"], Option(help="size uses the least RAM and flash, and may be slower.")
    ] = "speed"
    ram: Annotated[
        str | None,
        Option(metavar="BYTES", help="The limit on the C's working memory (its arena), such as 49152, 48K or 2M."),
    ] = None
    flash: Annotated[str | None, Option(metavar="BYTES", help="The limit on weights plus code.")] = None
    tune: Annotated[
        bool, Option("--tune", help="Choose kernels by timing them here, and save the choices in DIR/tuning.json.")
    ] = False
    tuning: Annotated[Path | None, Option(metavar="FILE", help="Use the tuning.json of an earlier --tune.")] = None
    name: Annotated[str | None, Option(help="The prefix of C symbols and files. Default: the model's name.")] = None
    c_arrays: Annotated[
        bool, Option("--c-arrays", help="Write the weights as C arrays, for toolchains without .incbin.")
    ] = False
    weights_section: Annotated[str | None, Option(metavar="NAME", help="The linker section for the weights.")] = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {**vars(self), "ram": parse_bytes("--ram", self.ram), "flash": parse_bytes("--flash", self.flash)}


def _load_at_sizes(source: ModelOptions, images: Path | None) -> tuple["Model", "list[SizeSource] | None"]:
    """The model at the first size, and all the sizes if there are several."""
    from netkiln.passes.size import FIXED_SIZE

    texts = parse_sizes(source.size)
    model = replace(source, size=texts[0] if texts else None).load(images=images)
    if len(texts) < 2:
        return model, None
    if FIXED_SIZE not in model.graph.metadata_props:
        return model, [size for size in map(parse_size, texts) if size]
    others = (replace(source, size=text, random_weights=False).load(need_weights=False) for text in texts[1:])
    return model, [model, *others]


def build(
    source: ModelOptions,
    code: CodeOptions,
    how: PrecisionOptions,
    page: PageOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="The folder to write. Default: build/NAME.")
    ] = None,
    images: Images = None,
    precision: Precision = None,
    data: Data = None,
    split: Split = None,
    test_vectors: Annotated[
        int, Option(min=0, metavar="N", help="Store N labelled photos of --data, for `make test` to score.")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Compile a model to C, check the code, and time it.

    The result is a folder of C, or with --package a library or another package. It exits with 1 if the check fails.

    Example: netkiln build model.onnx -o firmware/model --precision int8 --images photos/
    """
    from netkiln.api.build import build as build_folder
    from netkiln.building.views import build_page, print_build
    from netkiln.report.terminal import print_json, progress_bar

    keywords = code.keywords
    model, sizes = _load_at_sizes(source, images)
    with progress_bar() as progress:
        report = build_folder(
            model,
            output,
            images,
            precision=precision,
            sizes=sizes,
            quantization=how.keywords if how != PrecisionOptions() else None,
            data=data,
            split=split,
            test_vectors=test_vectors,
            original=source.model,
            seed=source.seed,
            force=page.force,
            progress=progress,
            **keywords,
        )
    print_json(report) if as_json else print_build(report)
    page.write(lambda: build_page(report))
    raise Exit(1 if report.passed is False else 0)
