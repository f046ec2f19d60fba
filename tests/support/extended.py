"""The tests that run only with `scripts/test.sh -m extended`, so that CI stays under 20 minutes.

Most are further cases of a test that CI runs too. A pattern is searched for in the test's id.
"""

import re

# In CI these are compared with the stock model under each kernel. A family of the same design has the other tests.
LOOK_ALIKES = (
    "qwen2|qwen3|seed_oss|mistral|mixtral|granite|gemma3_text|qwen2_vl|qwen2_5_vl|qwen3_5_moe|qwen3_vl_moe"
    "|qwen3_omni_moe"
)
# These too, but only under the kernels that `auto` picks.
FURTHER_FAMILIES = (
    "falcon_h1|granitemoehybrid|qwen3_next|kimi_linear|lfm2_moe|gemma3n_text|deepseek_v32|glm4_moe|glm4_moe_lite"
    "|minimax_m2|olmo3|ministral3|mistral4|mistral3|internvl|glm4v|voxtral|gemma4|gemma3n|lfm2_vl|llama4"
)
PATTERNS = [
    r"^tests/programs/",  # they need llama.cpp and Ollama, which scripts/test-gguf.sh installs
    r"test_gguf_weights.py::test_a_run_computes\w+\[(?!rslora|untied|experts|scaled-queries|qlora|dora)",
    r"test_gguf_weights.py::test_(the_file_computes\w+\[.*-layers|a_quant_rounds\w+\[q)",
    r"test_context_length.py::\w+\[(longrope-within|usual|long-rows|few-positions)",
    r"test_portable.py::\w+\[(short-macro-call|syntax)",
    r"test_stock_template.py::test_a_run_from_an_export\w+\[format",
    r"test_upload.py::test_(an_organisation|a_server_without|a_bad_token|with_xet|a_commit_by_another)",
    r"test_upload.py::\w+\[(organisation|fine-grained|not-writable|too-large|long-limit)",
    r"test_push.py::test_(the_source_model\w+\[(?!run)|an_adapter_does_not|a_failed_push|a_gguf_of_another_type|a_pushed_gguf\w+\[adapter)",
    r"test_pushing.py::test_(what_a_killed|the_command|an_outage|an_old_run|saves_are|on_two_ranks|other_commands\w+\[(?!preview))",
    rf"test_families.py::(?!test_two_steps)\w+\[({LOOK_ALIKES}|{FURTHER_FAMILIES})\]",
    rf"test_two_steps_equal_the_stock_model\[({FURTHER_FAMILIES})-(?!native)",
    rf"test_every_family_decodes_in_batches\w+\[({LOOK_ALIKES})\]",
    r"test_recent_media.py::test_(verify_passes\[(?!gemma3-False)|dpo\w+\[(?!gemma3\])|other_layouts)",
    r"test_recent_media.py::test_(the_sampler_agrees\w+\[(?!gemma3-auto|voxtral)|preview_and_plan\[gemma3n)",
    r"test_sparse_attention.py::(test_a_step_with_real_heads|test_a_plan_traces|.*\[.*(axk2|hy_v4|qwen4))",
    r"test_layer_kinds.py::test_(attention_does_not_wait|two_ranks\w+\[(?!gemma4-tensor)|.*(gemma4-large|llama4-top2))",
    r"test_stored_4_bits.py::test_(verify_holds\w+\[lora|it_trains\w+\[nf4|weights_that_are_needed)",
    r"test_qlora.py::test_every_layout\w+\[(?!gpt_oss)",
    r"test_one_card.py::test_\w+takes_what_was_planned\[3-",
    r"test_layers_that_share_weights_train_on_two_ranks|test_an_unusual_tensor_parallel_plan",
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
    r"test_verify_exports.py::test_(an_adapter_(that|passes_merged)|a_run_stands|another_run|a_lost|rows_that|a_model)",
    r"test_verify_exports.py::test_(a_server|a_slow|the_cost|a_planted\w+\[(?!doubled|missing-stop|weights))",
    r"test_verify_run_kinds.py|test_export_remote_code.py",
    r"test_export_weights.py::test_(a_sound\w+\[(?!gemma3-all-sliding|qlora)|an_update_that|a_qlora)",
    r"test_gpu_steps.py::\w+\[more-",
    r"test_no_sum_in_a_bf16_step_is_rounded_at_each_addend\[(gpt2|qwen2-dpo|qwen3_moe)",
    r"test_sharded_qlora_trains_on_the_right_weights\[fp16",
    r"test_agents.py::test_the_(sampler_agrees\w+\[(process|vllm)|gradient\w+\[(?!grpo))",
    r"test_each_family_follows_planted_routes\[(?!deepseek_v2|deepseek_v3\]|gpt_oss|llama4_text)",
    r"test_each_family_has_its_routes\w+\[(?!mixtral)",
    r"test_a_race_counts_tokens|test_a_recipe_with_an_agent_is_checked\[right|test_agents.py::test_(images|neither)",
    r"test_under_eviction_and_preemption\w+\[(deepseek_v4|glm_moe_dsa|gemma4_text|llama4_text|jamba)",
    r"test_vllm_nccl.py::test_(sharded_weights|a_transfer_that_breaks\w+\[(hang|restart))",
    r"test_vllm_servers.py::test_(an_agents_calls|.*\[lora\])",
    r"test_routing_replay.py::test_(in_compiled|on_two_ranks\[(?!pipeline))",
    r"test_replayed_routes.py::test_(on_a_gpu|verify|it_narrows|on_two_ranks|the_tokens_of|.*\[(process|luspo))",
]


def is_extended(test_id):
    return any(re.search(pattern, test_id) for pattern in PATTERNS)
