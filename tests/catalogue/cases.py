"""For each class that has a peer: settings that reach its switches, and known differences."""

DECAY = {"weight_decay": 0.1}
_DECAY_MODES = [
    DECAY | {"weight_decouple": False},
    DECAY | {"weight_decouple": True},
    DECAY | {"weight_decouple": True, "fixed_decay": True},
]
_AVERAGING = [DECAY, {"warmup_steps": 5}, {"r": 0.5, "weight_lr_power": 1.5}]

SWITCHES = {
    "Lion": [DECAY | {"betas": (0.5, 0.8)}],
    "Lamb": [
        {"bias_correction": False},
        {"grad_averaging": False},
        {"max_grad_norm": None},
        {"max_grad_norm": 1e3},
        {"trust_clip": True},
        {"weight_decay": 0},
        {"weight_decay": 0, "always_adapt": True},
        {"decoupled_decay": True},
    ],
    "Lars": [
        DECAY,
        {"always_adapt": True},
        DECAY | {"trust_clip": True, "lr": 8e-4},
        DECAY | {"momentum": 0.9, "dampening": 0.2},
        DECAY | {"momentum": 0.9, "nesterov": True},
    ],
    "AdaBelief": [
        DECAY,
        DECAY | {"decoupled_decay": False},
        DECAY | {"fixed_decay": True},
        {"amsgrad": True},
        {"degenerated_to_sgd": False},
        {"rectify": False, "eps": 1e-3},
        {"rectify": False, "amsgrad": True, "betas": (0.9, 0.5)},
    ],
    "Adan": [DECAY | {"no_prox": True}, DECAY],
    "Adopt": [
        {"clip_exp": None},
        DECAY,
        DECAY | {"decoupled": True, "clip_exp": 0.25, "eps": 0.5},
    ],
    "LaProp": [DECAY | {"eps": 0.1}],
    "MADGRAD": [
        DECAY,
        DECAY | {"decoupled_decay": True},
        DECAY | {"decoupled_decay": True, "momentum": 0},
    ],
    "NovoGrad": [
        DECAY,
        DECAY | {"decoupled_decay": True},
        {"grad_averaging": True},
        {"amsgrad": True, "betas": (0.9, 0.5)},
    ],
    "Mars": [
        DECAY | {"optimize_1d": True},
        {"mars_type": "lion", "optimize_1d": True},
        DECAY | {"mars_type": "lion", "gamma": 0.5},
        DECAY | {"lr_1d_factor": 0.5, "betas_1d": (0.5, 0.8)},
    ],
    "AdEMAMix": [*_DECAY_MODES, {"t_alpha_beta3": 7, "alpha": 3.0}],
    "Yogi": [*_DECAY_MODES, {"initial_accumulator": 0.5}],
    "StableAdamW": [{"weight_decay": 0}, {"eps": 0.5, "betas": (0.5, 0.8)}],
    "CAME": [DECAY | {"clip_threshold": 20.0, "eps": (0.1, 0.2)}],
    "AdamWScheduleFree": _AVERAGING,
    "SGDScheduleFree": _AVERAGING,
    "Prodigy": [
        {"beta3": 0.9},
        DECAY,
        DECAY | {"decouple": False},
        {"use_bias_correction": True, "d0": 1e-4},
        {"safeguard_warmup": True},
        {"d0": 1e-3, "d_coef": 2.0, "growth_rate": 1.1},
    ],
    # At these values of delta, each kind of projection is taken on some steps.
    "AdamP": [
        {"nesterov": True, "betas": (0.5, 0.8)},
        DECAY | {"delta": 2.2, "wd_ratio": 0.3, "eps": 0.01},
    ],
    "SGDP": [
        {"momentum": 0.9, "dampening": 0.2},
        DECAY
        | {
            "momentum": 0.5,
            "nesterov": True,
            "delta": 2.2,
            "wd_ratio": 0.3,
            "eps": 0.01,
        },
    ],
    "NAdamW": [
        {"weight_decay": 0, "maximize": True},
        DECAY | {"clipping_threshold": 0.9, "betas": (0.5, 0.8), "eps": 0.01},
    ],
    "SGDW": [
        {"momentum": 0.9, "dampening": 0.2, "maximize": True},
        DECAY | {"momentum": 0.9, "nesterov": True},
    ],
    "AdafactorBigVision": [
        DECAY | {"momentum": None, "unscaled_wd": True, "decay_offset": 3, "eps": 0.1},
        {"min_dim_size_to_factor": 1, "decay_rate": 0.5, "beta2_cap": 0.6},
        DECAY
        | {"min_dim_size_to_factor": 3, "clipping_threshold": 0.9, "momentum": 0.5},
    ],
    "Signum": [*_DECAY_MODES[:2], DECAY | {"momentum": 0}, {"momentum": 0.5}],
    "RAdamScheduleFree": [
        {"r": 0.5, "weight_lr_power": 1.5, "eps": 0.01},
        DECAY | {"silent_sgd_phase": False, "betas": (0.5, 0.8)},
    ],
    "SophiaH": [*_DECAY_MODES, {"betas": (0.5, 0.8), "eps": 0.3, "rho": 2.0}],
    "Adahessian": [
        {"avg_conv_kernel": True, "betas": (0.5, 0.8)},
        DECAY | {"hessian_power": 0.5, "eps": 0.01},
    ],
}

ONLY_THEIRS = {
    "Mars": {"exp_avg_sq"},
    "StableAdamW": {"eps_sq", "kahan_comp"},
    "CAME": {"RMS"},
    "SGDW": {"momentum_buffer"},
    "SophiaH": {"hessian"},
    "Adahessian": {"hessian step"},
}
"""State keys that the peer may hold, and never reads or fills with a constant."""

IN_THEIR_GROUP = {"step", "lr_max", "weight_sum"}
"""State keys of ours that a peer may keep once for a group."""

LEFT_OUT = {
    "caution", "corrected_weight_decay", "use_triton", "decoupled_weight_decay",
    "decouple_lr", "max_lr", "kahan_sum", "triton", "gradient_release", "fsdp_in_use",
    "slice_p", "merge_dims", "data_format", "kwargs", "momentum_dtype",
    "update_period", "num_samples", "hessian_distribution", "update_each", "n_samples",
    "no_deprecation_warning", "mu_dtype", "precond_dtype", "flatten", "flatten_start_dim",
    "flatten_end_dim", "deterministic",
    "norm_kwargs", "algo", "conv_mode", "normalize_spatial", "scale_eps", "verbose",
    "cautious_weight_decay", "warmup_steps", "split", "multi_tensor", "mars", "mars_gamma",
    "palm", "precond_scheduler", "beta2_scale", "use_precond_schedule", "gradient_clipping",
    "update_clipping", "storage_dtype", "precond_grad_accum", "compile_step", "promote",
    "ecc", "param_ecc", "orig_shapes",
    "shape_interpretation",
}  # fmt: skip
"""Arguments that some peer has and we do not."""

MATRIX_METHODS = ("Shampoo", "SOAP", "GaLore")
OWN_TESTS = (
    "MoMo",
    "APOLLO",
    "Kron",
    "MuonAdamW",
    "NorMuon",
    "AdaMuon",
    "Scion",
    "KLSOAP",
    "BlockedShampoo",
)
"""Their peers keep states in another form, so each has a comparison of its own."""
MODERN = (*SWITCHES, "CautiousAdamW", *MATRIX_METHODS, *OWN_TESTS, "SGLD")
