"""llama.cpp's number formats: those that the `gguf` package encodes, and those that need `llama-quantize`."""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from treadle.models.export.gguf.tensors import GgufTensor
from treadle.runtime.errors import InputError, TreadleError

PROGRAM = "llama-quantize"
BY_PACKAGE = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
BY_PROGRAM = (
    *("q6_k", "q5_k", "q5_k_m", "q5_k_s", "q4_k", "q4_k_m", "q4_k_s", "q3_k", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
    *("iq4_nl", "iq4_xs", "iq3_m", "iq3_s", "mxfp4_moe", "tq2_0", "tq1_0"),
)
NEED_IMATRIX = ("q2_k_s", "iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s")
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ROUTERS = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")


def check_quant(quant: str) -> None:
    """Refuse a name that is unknown, or that cannot be written here."""
    name = quant.lower()
    if name in NEED_IMATRIX:
        raise InputError(
            f"quant: {quant} needs an importance matrix. Export with --quant f16, and then run llama-imatrix and "
            f"{PROGRAM} --imatrix; or choose a type that needs none, such as q3_k_m"
        )
    if name not in BY_PACKAGE + BY_PROGRAM:
        raise InputError(f"quant: {quant} is not one of {', '.join(BY_PACKAGE + BY_PROGRAM)}")
    if name in BY_PROGRAM and not shutil.which(PROGRAM):
        raise InputError(
            f"quant: {quant} needs llama.cpp's {PROGRAM}, which is not on the PATH. Install it with "
            "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp` (not in Ollama's environment), "
            f"or choose one of {', '.join(BY_PACKAGE)}"
        )


def file_type(quant: str) -> gguf.LlamaFileType:
    """Return the label of a file in one of the package's types."""
    return gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"]


def stays_f32(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether a tensor is never rounded: llama.cpp needs norms and biases so, and a router's ties would flip."""
    return len(shape) == 1 or name.endswith(ROUTERS)


def type_of(tensor: GgufTensor, quant: str, is_head: bool) -> Type:
    """Return the type in which a tensor is stored, in a file of one of the package's types."""
    if stays_f32(tensor.name, tensor.shape):
        return Type.F32
    # Errors in the head reach the logits directly, so llama-quantize also gives it more bits.
    wanted = Type.Q8_0 if is_head and quant not in FLOATS else Type[quant.upper()]
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if tensor.shape[-1] % block else wanted


def encode(name: str, rows: Tensor, stored_as: Type) -> np.ndarray:
    """Return the bytes of some fp32 rows."""
    largest = rows.abs().max()
    if not largest.isfinite():
        raise InputError(f"{name} holds NaN or infinity, so the model cannot be exported")
    # The quantised types have f16 scales.
    if stored_as not in (Type.F32, Type.BF16) and largest.half().isinf():
        raise InputError(f"quant: {name} holds {largest:.3g}, which does not fit in f16; export with --quant bf16")
    if dtype := FLOATS.get(stored_as.name.lower()):  # torch casts several times faster than the package
        return rows.to(dtype).contiguous().view(torch.uint8).numpy()
    return gguf.quantize(rows.contiguous().numpy(), stored_as)


def run_llama_quantize(unquantised: Path, out: Path, quant: str) -> None:
    """Have llama.cpp quantise a file."""
    command = [PROGRAM, str(unquantised.absolute()), str(out.absolute()), quant.upper()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        last_lines = "\n".join(done.stderr.strip().splitlines()[-3:])
        raise TreadleError(f"{PROGRAM} failed with status {done.returncode}:\n{last_lines}")
