"""The integer operators that a QDQ Model is rewritten to. They define INT8 results, and are never saved.

The numpy reference and the compiler both start from this form. Activations are uint8; int8 ones are shifted by 128.
Lookup and Softmax may also give uint16, which only DequantizeLinear and operators that move elements read.

Below, rescale(sum, m, s) is (sum * m + 2**(s - 1)) >> s in exact arithmetic, with |m| < 2**31 and 1 <= s <= 62, and
finish(v) is clip(v + y_zero, low, high). Every sum fits int32, whatever the input. Attributes that have a value per
output channel are int32 tensors. Padding stands for x_zero.

IntegerConv, IntegerConvTranspose (x, weights, bias), with the ONNX operator's attributes and layout of weights
    sum = bias + the convolution of (x - x_zero) with the weights, which are int8, or int16 within +-255.
    y = finish(rescale(sum, multipliers, shifts)), with `negative_multipliers` in place of `multipliers` where that
    attribute is present and sum < 0 (leaky ReLU and PReLU).
    Or, with the float32 attributes `scales` and `offsets`, y = float32(sum) * scales + offsets, rounded twice.
IntegerMatMul (x, weights, bias)
    The same with numpy's matmul, whose output channels are the last axis. Constant weights are a matrix;
    computed ones are uint8, less the attribute `weights_zero`.
IntegerAdd (a, b), broadcasting; either may be a uint8 constant
    y = finish(rescale((a - a_zero) * a_multiplier + (b - b_zero) * b_multiplier, 1, shift)), with |multipliers| < 2**21
    and shift <= 30.
IntegerMul (a, b), likewise
    y = finish(rescale((a - a_zero) * (b - b_zero), multiplier, shift))
IntegerLookup (x, table)
    y = table[x], or table[channel][x] along axis 1 for a table of two axes.
IntegerAveragePool (x), with AveragePool's attributes
    y = finish(rescale(sum of (x - x_zero), multipliers[n], shifts[n])), where n is AveragePool's divisor there.
IntegerReduceSum (x, axes), with `keepdims`
    y = finish(rescale(sum of (x - x_zero), multiplier, shift))
IntegerResize (x, region, scales, sizes), with Resize's attributes; linear, along at most two axes, nothing outside
    y = finish(rescale(sum of (x - x_zero) * the product of each axis's `fixed_weights`, multiplier, shift))
IntegerSoftmax (x, table), along `axis`; the table is 256 int32 values from 2**16 downwards
    e = table[the largest x - x]; y = finish((e * multiplier + (sum of e << 7)) // (sum of e << 8))
IntegerAttention (queries, transposed keys, values), each less its one of `zeros`, to float32
    score = rint(queries * factors) @ keys, with float32 `factors` of at most 128 along the queries' last axis
    gap = min(the row's largest score - score, 16 << shift), and f is the first 10 of the `shift` bits of its fraction
    weight = ((173 * f - 698700) * f + 1071884000) >> 15 >> (gap >> shift), which is 2**(15 - gap / 2**shift) to 0.2%
    y = (the sum, over each ATTENTION_CHUNK keys in turn, of float32(weight @ values) * scales) * (1 / sum of weights)

Standard operators that only move or compare elements work on uint8 as they are: Concat, MaxPool, nearest Resize,
ArgMax, Pad and the rest. MaxUnpool fills with its attribute `zero`. QuantizeLinear (one scale, to uint8) and
DequantizeLinear (one scale, or one per position along an axis) stand at the borders of whatever stays float.
"""

# Graph metadata of the integer form: 4 to 8. At 4, the compiler stores two weights in a byte.
WEIGHT_BITS = "netkiln.weight_bits"
# So many weights of 15 bits, times bytes, fit a sum of 32.
ATTENTION_CHUNK = 256
