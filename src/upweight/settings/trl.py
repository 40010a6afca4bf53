"""TRL's names for settings, each with ours and how its meaning differs."""

from collections.abc import Container

# TRL's names: our setting, or None, and what else its user should know.
_COUNTERPARTS: dict[str, tuple[str | None, str]] = {
    # What is trained on what
    "model_name_or_path": ("model", ""),
    "model_init_kwargs": ("model", "In Python that may be a model that you have loaded."),
    "ref_model": ("reference", ""),
    "teacher_model teacher_model_name_or_path": ("teacher", "Give --method distill too."),
    "processing_class": ("tokenizer", ""),
    "train_dataset dataset_name": ("data", ""),
    "dataset_config dataset_train_split": ("data", "Write OWNER/NAME/CONFIGURATION:SPLIT."),
    "eval_dataset": ("val", "It chooses the best model. The verdict's data is --test."),
    "output_dir": ("out", "It must be new or empty, and the model is saved in OUT/model."),
    "reward_funcs": ("reward", "Give a function, FILE.py:FUNCTION or hf:MODEL,output=logit."),
    "reward_weights": ("reward", "Each has its own, as in FILE.py:FUNCTION,weight=0.5."),
    "environment_factory": ("environment", ""),
    "chat_template_path": ("chat_template", "It takes a Jinja file, and no model's name."),
    "args": (None, "Pass each setting to upweight.train as a keyword of its own."),
    "config": (None, "Name a YAML file of settings first, as in `upweight train recipe.yaml`."),
    # Length of the run, and batches
    "max_steps": ("steps", ""),
    "num_train_epochs": ("epochs", "The default is 1 to 5, by the size of the data."),
    "per_device_train_batch_size": (
        "batch_size",
        "It counts a whole update, over all processes, and online it counts prompts, not answers.",
    ),
    "gradient_accumulation_steps": (
        "batch_size",
        "Multiply it in: that counts a whole update, which is cut into passes of "
        "--micro-batch-tokens.",
    ),
    "per_device_eval_batch_size auto_find_batch_size": (
        "micro_batch_tokens",
        "It counts tokens, and is halved if memory runs out.",
    ),
    "max_length max_seq_length": (
        "max_completion_tokens",
        "It limits the answer alone, and --max-prompt-tokens the prompt.",
    ),
    "max_prompt_length": ("max_prompt_tokens", ""),
    "max_completion_length": (
        "max_completion_tokens",
        "With tools it limits each turn, and --max-episode-tokens all of them.",
    ),
    # The optimizer and the weights
    "learning_rate": ("lr", "Its default is for LoRA, which is on by default."),
    "lr_scheduler_type": ("schedule", "It is constant, linear or cosine."),
    "warmup_ratio": ("warmup_steps", "It counts updates."),
    "optim": ("optimizer", "adamw_torch is adamw, the default."),
    "bf16 fp16 torch_dtype": ("dtype", "Give bfloat16, float16 or float32."),
    "gradient_checkpointing": ("activation_checkpointing", "It is off by default."),
    "use_peft peft_config": ("lora_rank", "LoRA is on by default, and 0 trains all weights."),
    "use_dora": ("dora", ""),
    "multi_objective_aggregation": ("scale_rewards", "normalize_then_sum is each."),
    "dataset_text_field": ("text_column", ""),
    "lora_r": ("lora_rank", ""),
    "lora_target_modules": ("lora_targets", ""),
    "load_in_4bit bnb_4bit_quant_type quantization_config": ("quantize", "Give nf4 or fp4."),
    "use_bnb_nested_quant": ("double_quantize", "It is on by default."),
    "use_cpu": ("device", "Give cpu."),
    "fsdp deepspeed": ("parallel", "Give fsdp. DeepSpeed is not supported."),
    # Losses and sampling
    "loss_type": (
        "method",
        "TRL's default for GRPO is grpo here, and for DPO dpo. dr_grpo, cispo and ipo keep "
        "their names, and DPO's other losses are --dpo-loss.",
    ),
    "importance_sampling_level": ("method", "sequence is gspo."),
    "num_generations": ("samples", ""),
    "num_generations_eval": ("eval_samples", "Above 1, it needs an --eval-temperature."),
    "generation_batch_size steps_per_generation": (
        "rollout_size",
        "It counts the prompts that are sampled at once, not answers or steps.",
    ),
    "num_iterations": ("rollout_epochs", ""),
    "epsilon": ("clip", ""),
    "epsilon_high": ("clip_high", "For cispo give 1 less: the bound is always 1 + clip_high."),
    "entropy_coef": ("entropy_weight", ""),
    "mask_truncated_completions": ("mask_truncated", ""),
    "normalize_advantages": ("scale_rewards", "Give batch."),
    "max_tool_calling_iterations": ("max_turns", "Give 1 more: it counts the last answer too."),
    "use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port": (
        "generator",
        "It is always a separate server: start `upweight serve`, and give vllm:URL.",
    ),
    "vllm_server_timeout": ("server_retries", "It counts the tries to reach a server."),
    "vllm_importance_sampling_clip_max": ("importance_cap", "It caps each token's weight."),
    "assistant_only_loss completion_only_loss": (None, "Only answers are ever trained."),
    "packing padding_free use_liger_kernel attn_implementation": (
        None,
        "The fast paths are chosen for the model and the device.",
    ),
    "precompute_ref_log_probs": (None, "For pairs, they are always computed once."),
    "disable_dropout": (None, "The model's own dropout is always off."),
    "remove_unused_columns": (None, "Every column reaches the reward functions."),
    # Validation, checkpoints and logs
    "eval_steps eval_strategy evaluation_strategy": (
        "eval_every",
        "It counts updates. By default a run validates four times, and never with --val none.",
    ),
    "metric_for_best_model load_best_model_at_end": ("select", "The best model is always kept."),
    "save_steps save_strategy": ("save_every", "It counts updates."),
    "save_total_limit": (None, "Two checkpoints are kept, and with --keep-models every model."),
    "resume_from_checkpoint": ("resume", "It takes no path, and continues the run in --out."),
    "log_completions": ("keep_rollouts", ""),
    "report_to": ("trackers", ""),
    "logging_steps logging_strategy": (None, "Every update is logged."),
    "push_to_hub hub_model_id": (None, "Use `upweight export --push-to-hub` after the run."),
}
COUNTERPARTS = {name: ours for names, ours in _COUNTERPARTS.items() for name in names.split()}


def beta_hint(settings: Container[str]) -> str:
    """A sentence to append, for a method that has these `settings` and no beta."""
    hint = " TRL's beta for GRPO and RLOO, the weight of the KL penalty, is --kl-weight here."
    return hint if "kl_weight" in settings else ""


def advice(given: str, settings: Container[str]) -> str | None:
    """What to say of a flag or key that is TRL's, to a command that has these `settings`."""
    if not (counterpart := COUNTERPARTS.get(given.lstrip("-").replace("-", "_"))):
        return None
    ours, note = counterpart
    if (ours or "lr") not in settings:  # Those without a counterpart are all about training.
        return None
    if not ours:
        return f"{given} is TRL's setting: leave it out. {note}"
    spelt = f"--{ours.replace('_', '-')}"
    spelt = spelt if given.startswith("-") else f"{ours} ({spelt})"
    return f"{given} is TRL's setting: use {spelt}. {note}".rstrip()
