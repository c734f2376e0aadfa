"""The ops that no model may run, even in TensorFlow. A model file is data, and may come from anyone."""

import re

_FAMILIES = {
    "runs Python": r"\w*PyFunc\w*",
    "writes files": r"WriteFile|Save(Slices|V2)?|MergeV2Checkpoints|\w*Summary\w*Writer|Write\w*Summary|PrintV2"
    r"|Debug(Identity|NanCount|NumericSummary)\w*|Copy(Host)?|DumpTensor|CalibrationStatisticsSaver",
    "reads files": r"ReadFile|MatchingFiles|ImmutableConst|Restore(Slice|V2)?|\w*Reader\w*|(De|En)codeProto\w*"
    r"|GenerateVocabRemapping|LoadAndRemapMatrix|InitializeTableFromTextFile\w*|FixedUnigramCandidateSampler"
    r"|Skipgram|IO>\w*",
    "may read files or reach the network": r"\w*Dataset\w*",
    "reaches the network or other devices": r"\w*Rpc\w*|RemoteCall|\w*(Send|Recv)\w*|Collective\w*|Nccl\w*",
    "ends the process": r"Abort",
    "runs native code that the model names": r"XlaCallModule|XlaCustomCall\w*|\w*MlirPassthroughOp",
}


def why_forbidden(op_type: str) -> str | None:
    for deed, pattern in _FAMILIES.items():
        if re.fullmatch(pattern, op_type):
            return f"this op {deed}, which no model may do; cut it off with --inputs or --outputs"
    return None
