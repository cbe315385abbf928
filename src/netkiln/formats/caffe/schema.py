"""The protobuf messages of Caffe's files, made at import from the tables below, in the notation of `data.messages`."""

from typing import Any

from netkiln.data.messages import message_classes

# Classes made at run time have no static fields.
Message = Any

# The forks give one number to different fields, so settings are read from text alone, where numbers play no part.
_PARAMETERS = {
    "accuracy": "top_k:int=1 axis:int=1 ignore_label:int",
    "argmax": "out_max_val:bool top_k:int=1 axis:int",
    "batch_norm": "use_global_stats:bool moving_average_fraction:float=0.999 eps:float=1e-5",
    "bias": "axis:int=1 num_axes:int=1 filler:Filler",
    "bn": "scale_filler:Filler shift_filler:Filler bn_mode:LEARN|INFERENCE",
    "concat": "axis:int=1 concat_dim:int",
    "convolution": """num_output:int bias_term:bool=true pad:int* kernel_size:int* group:int=1 stride:int*
        weight_filler:Filler bias_filler:Filler pad_h:int pad_w:int kernel_h:int kernel_w:int stride_h:int stride_w:int
        engine:ENGINE axis:int=1 force_nd_im2col:bool dilation:int*""",
    "crop": "axis:int=2 offset:int*",
    "data": """source:string batch_size:int backend:LEVELDB|LMDB rand_skip:int prefetch:int force_encoded_color:bool
        scale:float mean_file:string crop_size:int mirror:bool""",
    "dense_image_data": """source:string batch_size:int rand_skip:int shuffle:bool new_height:int new_width:int
        is_color:bool=true mean_file:string root_folder:string mirror:bool crop_width:int crop_height:int""",
    "detection_output": """num_classes:int share_location:bool=true background_label_id:int nms_param:NMS
        save_output_param:Saving code_type:CORNER|CENTER_SIZE|CORNER_SIZE variance_encoded_in_target:bool
        keep_top_k:int=-1 confidence_threshold:float visualize:bool visualize_threshold:float save_file:string
        clip:bool""",
    "dropout": "dropout_ratio:float=0.5 sample_weights_test:bool",
    "dummy_data": "shape:Shape* data_filler:Filler* num:int* channels:int* height:int* width:int*",
    "eltwise": "operation:PROD|SUM|MAX=SUM coeff:float* stable_prod_grad:bool",
    "elu": "alpha:float=1",
    "flatten": "axis:int=1 end_axis:int=-1",
    "hdf5_data": "source:string batch_size:int shuffle:bool",
    "image_data": """source:string batch_size:int=1 rand_skip:int shuffle:bool new_height:int new_width:int
        is_color:bool=true root_folder:string scale:float mean_file:string crop_size:int mirror:bool""",
    "inner_product": """num_output:int bias_term:bool=true weight_filler:Filler bias_filler:Filler axis:int=1
        transpose:bool""",
    "input": "shape:Shape*",
    "interp": "height:int width:int zoom_factor:int=1 shrink_factor:int=1 pad_beg:int pad_end:int",
    "loss": """ignore_label:int normalize:bool=true weight_by_label_freqs:bool class_weighting:float*
        normalization:FULL|VALID|BATCH_SIZE|NONE=VALID""",
    "lrn": """local_size:int=5 alpha:float=1 beta:float=0.75 norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL k:float=1
        engine:ENGINE""",
    "memory_data": "batch_size:int channels:int height:int width:int",
    "norm": "across_spatial:bool=true scale_filler:Filler channel_shared:bool=true eps:float=1e-10",
    "permute": "order:int*",
    "pooling": """pool:MAX|AVE|STOCHASTIC kernel_size:int stride:int=1 pad:int kernel_h:int kernel_w:int stride_h:int
        stride_w:int pad_h:int pad_w:int engine:ENGINE global_pooling:bool round_mode:CEIL|FLOOR ceil_mode:bool=true""",
    "power": "power:float=1 scale:float=1 shift:float",
    "prelu": "filler:Filler channel_shared:bool",
    "prior_box": """min_size:float* max_size:float* aspect_ratio:float* flip:bool=true clip:bool variance:float*
        img_size:int img_h:int img_w:int step:float step_h:float step_w:float offset:float=0.5""",
    "relu": "negative_slope:float engine:ENGINE",
    "relu6": "negative_slope:float",
    "reshape": "shape:Shape axis:int num_axes:int=-1",
    "scale": "axis:int=1 num_axes:int=1 filler:Filler bias_term:bool bias_filler:Filler",
    "shuffle_channel": "group:int=1",
    "sigmoid": "engine:ENGINE",
    "slice": "axis:int=1 slice_point:int* slice_dim:int",
    "softmax": "engine:ENGINE axis:int=1",
    "tanh": "engine:ENGINE",
    "transform": """scale:float=1 mirror:bool crop_size:int mean_file:string mean_value:float* force_color:bool
        force_gray:bool""",
    "upsample": "scale:int=2 scale_h:int scale_w:int pad_out_h:bool pad_out_w:bool upsample_h:int upsample_w:int",
}

_V1_NAMES = """ACCURACY CONCAT CONTRASTIVE_LOSS CONVOLUTION DATA DECONVOLUTION DROPOUT DUMMY_DATA ELTWISE EUCLIDEAN_LOSS
    EXP FLATTEN HINGE_LOSS IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT INTERP MEMORY_DATA MULTINOMIAL_LOGISTIC_LOSS
    POOLING POWER SIGMOID SIGMOID_CROSS_ENTROPY_LOSS SILENCE SLICE SOFTMAX SPLIT THRESHOLD UPSAMPLE WINDOW_DATA"""
# From a V1 layer's enum to the current type.
V1_TYPES = {
    **{name: name.title().replace("_", "") for name in _V1_NAMES.split()},
    **{name.upper(): name for name in ("AbsVal", "ArgMax", "BN", "BNLL", "LRN", "MVN", "ReLU", "TanH")},
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
}

_LAYER = "bottom:string* top:string* loss_weight:float* include:Rule* exclude:Rule* " + " ".join(
    f"{name}_param:{name}" for name in _PARAMETERS
)
_TEXT = {
    "Net": """name:string input:string* input_dim:int* input_shape:Shape* force_backward:bool debug_info:bool
        state:State layer:Layer* layers:V1Layer*""",
    "Layer": f"name:string type:string {_LAYER} param:Rates* phase:TRAIN|TEST propagate_down:bool*",
    "V1Layer": f"""name:string type:NONE|{"|".join(V1_TYPES)} {_LAYER} param:string* blobs_lr:float*
        weight_decay:float* blob_share_mode:STRICT|PERMISSIVE*""",
    "Solver": """net:string train_net:string test_net:string* train_state:State test_state:State* test_iter:int*
        test_interval:int test_initialization:bool test_compute_loss:bool base_lr:double display:int average_loss:int
        max_iter:int iter_size:int=1 lr_policy:string gamma:double power:double momentum:double weight_decay:double
        regularization_type:string=L2 stepsize:int stepvalue:int* clip_gradients:double=-1 snapshot:int
        snapshot_prefix:string snapshot_diff:bool snapshot_after_train:bool snapshot_format:HDF5|BINARYPROTO
        solver_mode:CPU|GPU device_id:int random_seed:long=-1 type:string delta:double=1e-8 rms_decay:double=0.99
        solver_type:SGD|NESTEROV|ADAGRAD|RMSPROP|ADADELTA|ADAM momentum2:double=0.999 debug_info:bool
        layer_wise_reduce:bool weights:string*""",
    "NMS": "nms_threshold:float=0.3 top_k:int eta:float=1",
    "Saving": """output_directory:string output_name_prefix:string output_format:string label_map_file:string
        name_size_file:string num_test_image:int""",
    "Shape": "dim:long*",
    "Rates": "name:string share_mode:STRICT|PERMISSIVE lr_mult:float=1 decay_mult:float=1",
    "State": "phase:TRAIN|TEST=TEST level:int stage:string*",
    "Rule": "phase:TRAIN|TEST min_level:int max_level:int stage:string* not_stage:string*",
    "Filler": """type:string=constant value:float min:float max:float=1 mean:float std:float=1 sparse:int=-1
        variance_norm:FAN_IN|FAN_OUT|AVERAGE""",
    **_PARAMETERS,
}
_ENGINES = "DEFAULT|CAFFE|CUDNN|MKL2017|MKLDNN|DEPTHWISE"

# What every fork's binary files agree on.
_BLOB = "num:int@1 channels:int@2 height:int@3 width:int@4 shape:Shape@7"
_BINARY = {
    "Weights": "name:bytes@1 layers:V1Weights*@2 layer:LayerWeights*@100",
    "LayerWeights": "name:bytes@1 type:bytes@2 bottom:bytes*@3 top:bytes*@4 blobs:bytes*@7 phase:int@10 bn:bytes@45",
    "BNWeights": "mode:int@3",
    "V1Weights": "layer:V0Weights@1 name:bytes@4 blobs:bytes*@6",
    "V0Weights": "name:bytes@1 blobs:bytes*@50",
    "Blob": f"{_BLOB} data:float*@5 double_data:double*@8",
    "SolverState": "iter:long@1 learned_net:bytes@2 history:bytes*@3",
    # Packed floats have the wire form of bytes, which numpy takes without a Python object for each number.
    "PackedBlob": f"{_BLOB} data:bytes*@5",
}

_CLASSES = message_classes(
    {name: fields.replace(":ENGINE", f":{_ENGINES}") for name, fields in (_TEXT | _BINARY).items()}
)


def new(kind: str, /, **fields: Any) -> Message:
    """A message of one of the kinds in the tables."""
    return _CLASSES[kind](**fields)


def choice(message: Message, field: str) -> str:
    """The name of an enum field's value."""
    return str(message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name)


def as_written(number: float) -> float:
    """To the seven digits that a float32 field holds, so that 0.1 stays 0.1."""
    return float(f"{number:.7g}")
