"""Families of ONNX ops that passes treat alike."""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNARY = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Tan Tanh"
)
BROADCASTING = _ops(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min "
    "Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
ELEMENTWISE = UNARY | BROADCASTING
REDUCTIONS = _ops("ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
POOLS = _ops("AveragePool MaxPool")
CONVOLUTIONS = _ops("Conv ConvTranspose")
HEAVY = CONVOLUTIONS | {"MatMul"}
"""Where a network's time goes, and what a GPU or a narrower type is for."""
RECURRENT = _ops("GRU LSTM RNN")
RESHAPES = _ops("Reshape Squeeze Unsqueeze")
"""These keep every element and its order."""
PICKERS = RESHAPES | {"MaxPool", "Slice", "Split", "Transpose"}
"""These only move or pick elements, so in 8 bits their result has the scale of their input."""
RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(REDUCTIONS | RESHAPES | {"CumSum", "Expand", "OneHot", "Split", "Tile", "TopK"}, (1,)),
    "ConstantOfShape": (0,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
"""The inputs whose values, and not only shapes, decide an op's geometry."""
