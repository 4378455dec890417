"""What Stable-Baselines3, CleanRL and Brax call our settings, for the errors that say so."""

from collections.abc import Collection

from jaxrl.core.errors import InputError, unknown_name

# Their name: ours. Of several, the first that the algorithm has applies.
_RENAMED = {
    "Stable-Baselines3": {
        "total_timesteps": "steps",
        "n_envs": "num_envs",
        "eval_freq": "eval_every",
        "n_eval_episodes": "eval_episodes",
        "policy_kwargs": "hidden",
        "net_arch": "hidden",
        "activation_fn": "activation",
        "norm_obs": "normalize_obs",
        "norm_reward": "normalize_reward",
        "n_steps": "n_step update_every",
        "n_epochs": "epochs",
        "clip_range_vf": "value_clip_range",
        "ent_coef": "entropy_coef temperature",
        "vf_coef": "value_coef",
        "log_std_init": "initial_log_std",
        "buffer_size": "replay_size",
        "learning_starts": "warmup_steps",
        "train_freq": "update_every",
        "gradient_steps": "updates_per_step",
        "action_noise": "noise",
        "target_policy_noise": "target_noise",
        "target_update_interval": "target_every target_delay",
        "exploration_initial_eps": "epsilon_start",
        "exploration_final_eps": "epsilon_end",
        "exploration_fraction": "epsilon_steps",
        "n_critics": "num_critics",
        "lstm_hidden_size": "recurrent_size",
        "n_sampled_goal": "her_ratio",
        "goal_selection_strategy": "her_strategy",
    },
    "CleanRL": {
        "num_steps": "update_every",
        "anneal_lr": "learning_rate_decay",
        "num_minibatches": "batch_size",
        "update_epochs": "epochs",
        "clip_coef": "clip_range",
        "clip_vloss": "value_clip_range",
        "policy_lr": "learning_rate",
        "q_lr": "critic_learning_rate",
        "train_frequency": "update_every",
        "policy_frequency": "policy_delay",
        "policy_noise": "target_noise",
        "noise_clip": "target_noise_clip",
        "exploration_noise": "noise_scale",
        "target_network_frequency": "target_every target_delay",
        "start_e": "epsilon_start",
        "end_e": "epsilon_end",
        "alpha": "temperature",
        "autotune": "tune_temperature",
    },
    "Brax": {
        "num_timesteps": "steps",
        "num_evals": "eval_every",
        "num_eval_envs": "eval_episodes",
        "max_devices_per_host": "devices",
        "episode_length": "env.max_episode_steps",
        "action_repeat": "env.action_repeat",
        "discounting": "gamma",
        "normalize_observations": "normalize_obs",
        "unroll_length": "update_every",
        "num_updates_per_batch": "epochs",
        "clipping_epsilon": "clip_range",
        "clipping_epsilon_value": "value_clip_range",
        "entropy_cost": "entropy_coef",
        "vf_loss_coefficient": "value_coef",
        "desired_kl": "adaptive_kl",
        "randomization_fn": "env.randomization_fn",
        "max_replay_size": "replay_size",
        "min_replay_size": "warmup_steps",
        "grad_updates_per_step": "updates_per_step",
    },
}
# Where the value does not carry over as it is.
_CONVERSIONS = {
    "eval_freq": "counts the steps of all environments",
    "action_noise": "is gaussian or ou, with noise_scale",
    "exploration_fraction": "is in steps, with epsilon_decay=linear",
    "anneal_lr": "is linear or cosine",
    "num_minibatches": "is the size of one minibatch",
    "clip_vloss": "is the range itself",
    "num_evals": "is in steps",
    "unroll_length": "is each environment's steps in a whole rollout",
    "vf_loss_coefficient": "is half of it",
}


def unknown_setting(owner: str, name: str, known: Collection[str]) -> InputError:
    """Builds the error for a setting that `owner` lacks."""
    for library, renamed in _RENAMED.items():
        for ours in renamed.get(name, "").split():
            if ours in known or (ours.startswith("env.") and "env" in known):
                conversion = f", which {_CONVERSIONS[name]}" if name in _CONVERSIONS else ""
                return InputError(
                    f"unknown {owner} setting {name!r}; that is {library}'s name for "
                    f"{ours}{conversion}"
                )
    return unknown_name(f"{owner} setting", name, known)
