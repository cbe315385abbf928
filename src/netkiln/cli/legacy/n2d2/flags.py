"""N2D2's flags, and what becomes of each."""

from pathlib import Path

from netkiln.cli.legacy.flags import SKIP_BAD, Arguments, Flag, natural, one_of

# Each export, and the CPU that its C is written for.
EXPORTS = {"C": "portable", "CPP": "host", "CPP_STM32": "portable", "ONNX": None}
CALIBRATIONS = {"None": "minmax", "MSE": "mse", "KL-Divergence": "kl", "Quantile": "percentile"}
RESCALES = {
    **dict.fromkeys(("Floating-point", "Fixed-point", "Fixed-point16", "Fixed-point32")),
    "Single-shift": "shift",
    "Double-shift": "double-shift",
}
# netkiln's own, for files whose preprocessing it cannot follow.
PIXELS = ("--preprocess", "--mean", "--std", "--channels", "--resize")
_BITS = (4, 5, 6, 7, 8, -16, -32)
_NO_SPIKES = "Spiking networks are not supported."
_NO_LOGS = "the run's report.html, `netkiln data` and `netkiln check` show such things."

FLAGS = (
    Flag("-learn", "Train on this many images, then test.", kind=natural),
    Flag("-learn-epoch", "Train for this many epochs, then test.", kind=natural),
    Flag("-test", "Score the test set.", values=0),
    Flag("-w", "The weights folder. /dev/null loads nothing.", kind=Path),
    Flag("-seed", "Seeds the fillers and the order of the images.", kind=natural),
    Flag("-export", f"Export as {', '.join(EXPORTS)}."),
    Flag("-nbbits", "8, the default, down to 4 for integer weights; -32 or -16 for floats.", kind=int),
    Flag("-calib", "-1 calibrates on the whole validation set; else up to 500 learning images serve.", kind=int),
    Flag("-act-clipping-mode", f"One of {', '.join(CALIBRATIONS)}.", kind=one_of(*CALIBRATIONS)),
    Flag("-act-rescaling-mode", f"One of {', '.join(RESCALES)}.", kind=one_of(*RESCALES)),
    Flag("-db-export", "The number of test images that `make test` scores; -1 for all.", kind=int),
    Flag("--data", "netkiln's own: a labelled data set in place of the [database].", kind=Path),
    Flag("--target", "netkiln's own: the CPU to write C for."),
    Flag("--dialect", "netkiln's own: tanh, for files from before May 2021."),
    *(Flag(name, "netkiln's own: how photos become inputs, as in `netkiln run`.") for name in PIXELS),
    SKIP_BAD,
    Flag("--resume", "netkiln's own: go on with the latest run of this network.", values=0),
    Flag("--force", "netkiln's own: replace weights and exports that netkiln did not write.", values=0),
    Flag("-fuse", values=0, ignored="batch norm is always folded."),
    Flag("-export-parameters", ignored="netkiln's exports have no parameter file."),
    Flag("-log -log-epoch -report -ws", ignored="netkiln chooses when to log and to score."),
    Flag("-stop-valid", ignored="the run goes on to its end, and keeps its best weights."),
    Flag("-valid-metric", ignored="the best weights are those with the highest recognition rate."),
    Flag("-w-ignore", values=0, ignored="in training, cells without files always start from their fillers."),
    Flag("-dev -multidev", ignored="training uses a GPU where there is one, and CUDA_VISIBLE_DEVICES chooses which."),
    Flag("-wt-clipping-mode", ignored="weights get a scale for each channel, and need no clipping."),
    Flag("-act-quantile-value", ignored="the percentile is netkiln's own."),
    Flag("-act-rescale-per-output", values=0, ignored="each output channel always has its own scale."),
    Flag("-no-unsigned", values=0, ignored="the exported C takes pixels or floats, whatever it uses inside."),
    Flag("-no-cle", values=0, ignored="netkiln decides for itself how to even out the channels."),
    Flag("-calib-reload", values=0, ignored="calibration is always done anew."),
    Flag("-log-db-stats -log-kernels -log-json", values=0, ignored=_NO_LOGS),
    Flag("-log-outputs -pre-samples -verbose", ignored=_NO_LOGS),
    Flag("-l", refused="netkiln does not read N2D2's saved states. Give the weights folder with -w."),
    Flag("-test-index -test-id", refused="To run one image: netkiln run NET.ini IMAGE"),
    Flag("-bench", values=0, refused="To time training: netkiln profile NET.ini --engine torch"),
    Flag("-check", values=0, refused="The gradients are PyTorch's. `netkiln check` checks the compiled layers."),
    Flag("-find-lr -pruning -finetuning -testAdv -save-test-set", refused="netkiln has nothing like it."),
    Flag("-testQAT -qat-sat", values=0, refused="Training an INT8 model with `netkiln train` is its way of QAT."),
    Flag("-learn-stdp -present-time -ts", refused=_NO_SPIKES),
)


def export_refusal(given: Arguments) -> list[str] | None:
    """Why the export that is asked for cannot be made, and what to do instead."""
    kind, bits = given.get("-export"), given.get("-nbbits", 8)
    if kind is None:
        return None
    if kind.startswith("DNeuro"):
        return [
            f"-export {kind} cannot be honoured: DNeuro is a closed FPGA format, which only CEA's own tools write.",
            "-export C is the way: it gives a folder of plain C, with the same integer arithmetic on every CPU.",
        ]
    if kind not in EXPORTS:
        advice = "Use -export ONNX, which TensorRT reads, or -export C." if "CPP_" in kind else "Use -export C."
        return [f"-export {kind} cannot be honoured: netkiln exports {', '.join(EXPORTS)}.", advice]
    if bits not in _BITS:
        return [f"-nbbits {bits} cannot be honoured.", "Choose 4 to 8 for integer weights, or -32 or -16 for floats."]
    return None
