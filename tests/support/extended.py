"""The tests that run only with `scripts/test.sh -m extended`, so that CI stays under 20 minutes.

Most are further cases of a test that CI runs too. A pattern is searched for in the test's id.
"""

import re

# In CI these are compared with the stock model under each kernel. A family of the same design has the other tests.
LOOK_ALIKES = (
    "qwen2|qwen3|seed_oss|mistral|mixtral|granite|gemma3_text|qwen2_vl|qwen2_5_vl|qwen3_5_moe|qwen3_vl_moe"
    "|qwen3_omni_moe"
)
PATTERNS = [
    rf"test_families.py::(?!test_two_steps)\w+\[({LOOK_ALIKES})\]",
    r"test_full_tuning\[llama-\{'\w+': 4\}",
    r"test_full_tuning\[(mixtral|qwen3-\{'replicate': 2, 'tensor')",
    r"test_layouts.py::test_lora\[(llama-\{'replicate': 2, 'shard'|qwen3_moe)",
    r"test_layouts.py::test_bf16_compute_is_close_to_fp32\[.*(bf16'\}-lora|'sequence': 2\}-full)",
    r"test_invariants_1_to_3\[(dft|asft|ipo|simpo|orpo|custom)-lora",
    r"test_each_loss_is_the_plain_loops_on_any_split\[(bnpo|dr_grpo|luspo|cispo|sapo)",
    r"test_every_layout_gives_the_single_process_run\[(gpt_oss|llama-\{'tensor')",
    r"test_preferences_on_images_equal_a_plain_loop\[(idefics3|qwen2_5_vl)",
    r"test_resuming_from_every_step_of_three_epochs_gives_the_same_bits\[qwen3_moe",
    r"test_a_restart_ends_with_the_unbroken_run\[hang-sections2",
    r"test_a_server_that_restarts_gets_the_weights_again\[(drop-lora|hang-full)",
    r"test_block_compile.py::.*\[(offload|windows|moe|lora|qlora)\]",
    r"test_compiled_selective_recomputation_saves_less|test_compiled_adapters_on_two_ranks",
    r"test_auto_compiles_where_it_pays\[(full|qlora|tiled|dpo|named)",
    r"test_one_card.py::test_(all_of_an_8b_trains_on_80_gb\[muon|qlora_of_an_8b|the_advice)",
    r"test_no_option_that_fits_is_faster|test_rollouts_that_cannot_fit_are_refused",
    r"test_emulated_bf16_is_slow|test_two_tiles_have_the_peaks",
    r"test_tritons_compile_for_ampere_and_blackwell",
    r"test_a_sampler_process_that_dies_or_goes_silent_is_replaced",
    r"test_gpu_steps.py::\w+\[more-",
    r"test_no_sum_in_a_bf16_step_is_rounded_at_each_addend\[(gpt2|qwen2-dpo|qwen3_moe)",
    r"test_sharded_qlora_trains_on_the_right_weights\[fp16",
]


def is_extended(test_id):
    return any(re.search(pattern, test_id) for pattern in PATTERNS)
