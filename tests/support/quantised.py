"""Tiny models in each quantised format, beside the same weights in fp32 as the format's own library decodes them."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

WIDTHS = {"intermediate_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2}  # whole blocks of 64
LEFT_ALONE = "model.layers.0.self_attn.k_proj"  # a layer that stays unquantised, as in the "dynamic" releases
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile a kernel for each shape
def bnb_4bit(key, weight, kind="nf4", nested=True, storage=torch.uint8):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(
        weight, blocksize=64, quant_type=kind, compress_statistics=nested, quant_storage=storage
    )
    parts = {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
    return {key: codes, **parts}, functional.dequantize_4bit(codes, state)


def bnb_settings(kind="nf4", nested=True):
    return {
        **{"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", LEFT_ALONE]},
        **{"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested},
    }


def bnb_8bit(key, weight):
    from bitsandbytes import functional

    codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
    module = key.removesuffix(".weight")
    tensors = {key: codes, f"{module}.SCB": scales, f"{module}.weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, functional.int8_vectorwise_dequant(codes, scales)


def e2m1_codes(values):
    """The nearest codes, and the same two to a byte."""
    codes = (values[..., None] - E2M1).abs().argmin(-1)
    return codes, (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def mxfp4(key, stack):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = stack.mT.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1).log2().floor() - 2
    codes = e2m1_codes(blocks / exponents.exp2()[..., None])[1].contiguous()
    scales = (exponents + 127).to(torch.uint8).contiguous()
    wide = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    return {f"{key}_blocks": codes, f"{key}_scales": scales}, wide


def modelopt_nvfp4(key, weight):
    """By NVIDIA's formula. `test_libraries.py` compares with ModelOpt itself, where that is installed."""
    if weight.ndim == 3:  # stored as [experts, inputs, outputs]
        tensors, wide = modelopt_nvfp4("stack.weight", weight.mT.flatten(0, 1))
        codes, scales = (tensors[f"stack.weight{end}"].unflatten(0, (len(weight), -1)).mT for end in ("", "_scale"))
        tensors = {key: codes, f"{key}_weight_scale": scales, f"{key}_weight_scale_2": tensors["stack.weight_scale_2"]}
        return tensors, wide.unflatten(0, (len(weight), -1)).mT
    blocks = weight.unflatten(-1, (-1, 16))
    factor = weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1) / 6 / factor).to(torch.float8_e4m3fn)
    steps = (scales.float() * factor)[..., None]
    codes, packed = e2m1_codes(blocks / steps)
    tensors = {key: packed.flatten(-2), f"{key}_scale": scales, f"{key}_scale_2": factor}
    return tensors | {key.replace(".weight", ".input_scale"): torch.tensor(0.1)}, (E2M1[codes] * steps).flatten(-2)


def fp8_per_tensor(key, weight, scale_suffix):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    activations = key.replace(".weight", ".activation_scale")
    return {key: codes, key + scale_suffix: scale, activations: torch.tensor(0.1)}, codes.float() * scale


def compressed(key, weight, layout, weights):
    """Compress and decompress with the library. Its scales are those of a min-max observer."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": args.block_structure}
    rows, columns = sizes.get(args.strategy, (1, args.group_size))
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    least, most = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        least, most = least.flatten(), most.flatten()
    divisor = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(least, most, args, global_scale=divisor)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    if divisor is not None:
        state["weight_global_scale"] = divisor
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    wide = compressor.decompress(tensors, scheme)["weight"]
    if wide.dtype != torch.float32:  # it decompresses fp4 only to bf16
        exact = fake_quantize(weight, scale, zero_point, args, global_scale=divisor)
        torch.testing.assert_close(wide.float(), exact, rtol=2**-6, atol=0)
        wide = exact
    return {key.removesuffix("weight") + name: part.data for name, part in tensors.items()}, wide


def compressed_in_activation_order(key, weight, layout, weights):
    """As GPTQ's `actorder: group` stores it: the columns stay in place, and `g_idx` gives each one's group."""
    from_order = torch.randperm(weight.shape[1])
    in_groups = {name: value for name, value in weights.items() if name != "actorder"}
    tensors, wide = compressed(key, weight[:, from_order], layout, in_groups)
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    back = from_order.argsort()
    codes = unpack_from_int32(tensors[f"{key}_packed"], 4, weight.shape)
    tensors[f"{key}_packed"] = pack_to_int32(codes[:, back], 4)
    tensors[f"{key}_g_idx"] = (back // weights["group_size"]).int()
    return tensors, wide[:, back]


def compressed_format(layout, encode=compressed, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    settings = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    settings |= {"config_groups": {"group_0": group}, "ignore": ["lm_head", LEFT_ALONE, "re:.*mlp.gate$"]}
    if "scale_dtype" in weights:
        weights = weights | {"scale_dtype": getattr(torch, weights["scale_dtype"].removeprefix("torch."))}
    return functools.partial(encode, layout=layout, weights=weights), settings


FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
MODELOPT = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", f"{LEFT_ALONE}*", "*.router"]}
# For each kind, what encodes one weight, and the config's settings.
KINDS = {
    "nf4": (bnb_4bit, bnb_settings()),
    "nf4-in-bf16": (functools.partial(bnb_4bit, nested=False, storage=torch.bfloat16), bnb_settings(nested=False)),
    "fp4": (functools.partial(bnb_4bit, kind="fp4", nested=False), bnb_settings("fp4", nested=False)),
    "bnb-int8": (bnb_8bit, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
    "nvfp4": (modelopt_nvfp4, MODELOPT),
    "modelopt-fp8": (functools.partial(fp8_per_tensor, scale_suffix="_scale"), MODELOPT | {"quant_algo": "FP8"}),
    "fp8-tensor": (functools.partial(fp8_per_tensor, scale_suffix="_scale_inv"), {"quant_method": "fp8"}),
    "ct-fp8-tensor": compressed_format("float-quantized", **FP8, strategy="tensor"),
    "ct-fp8-channel": compressed_format("float-quantized", **FP8, strategy="channel"),
    "ct-fp8-block": compressed_format("float-quantized", **FP8, strategy="block", block_structure=[16, 32]),
    "ct-int8": compressed_format("int-quantized", num_bits=8, type="int", strategy="channel", symmetric=False),
    "ct-w8a16": compressed_format("pack-quantized", num_bits=8, type="int", strategy="channel"),
    "ct-w4a16": compressed_format("pack-quantized", **INT4),
    "ct-w4a16-zeros": compressed_format("pack-quantized", **INT4, symmetric=False),
    "ct-w4a16-order": compressed_format(
        "pack-quantized", compressed_in_activation_order, **INT4, symmetric=False, actorder="group"
    ),
    "ct-nvfp4": compressed_format(
        "nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"
    ),
    "ct-mxfp4": compressed_format(
        "mxfp4-pack-quantized", **FP4, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
}


def is_quantised(kind, key, tensor):
    if tensor.ndim == 3:
        return kind in ("mxfp4", "nvfp4") and ".experts." in key
    linear = tensor.ndim == 2 and re.search(r"(proj|projs\.\d+|fc\d|qkv|w\d)\.weight$", key)
    return kind != "mxfp4" and bool(linear) and LEFT_ALONE not in key


def save(kind, source, folder):
    """Quantise the fp32 model in `source`. Return its new folder, and one with the decoded weights in fp32."""
    encode, settings = KINDS[kind]
    packed, wide = (shutil.copytree(source, folder / name) for name in ("packed", "wide"))
    packed_tensors, wide_tensors = {}, load_file(source / "model.safetensors")
    torch.manual_seed(0)
    for key, tensor in list(wide_tensors.items()):
        parts = {key: tensor}
        if is_quantised(kind, key, tensor):
            parts, wide_tensors[key] = encode(key, tensor)
        packed_tensors |= parts
    for place, tensors in ((packed, packed_tensors), (wide, wide_tensors)):
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, place / "model.safetensors")
    if "quant_algo" in settings:  # as ModelOpt's first releases have it
        (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:  # under transformers 4 each expert was a linear layer, which bitsandbytes converts
        edit_config(packed, quantization_config=settings, transformers_version="4.57.0")
    return packed, wide


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def edit_tensors(folder, change):
    """Save the folder's tensors again, after `change` has altered their dictionary."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
