"""Trains MADDPG and I3Q on fresh seeds, and prints their scores beside baselines.

Runs are kept in --out.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from mpe2 import simple_spread_v4

import jaxrl
from benchmarks.kept_runs import FIRST_SEED, train_or_resume
from benchmarks.peers.workers import hardware

SEEDS, EPISODES, MPE2_EPISODES = 5, 2000, 200
CATCH_REWARD, ROUNDS = 10, 1000
SHARED_REPLAY = {
    "env.num_agents": 2,
    "env.continuous_actions": True,
    "joint_observations": True,
    "partner_actions": "replay",
    "share_weights": True,
}


def train(out, algorithm, env_id, label="", **settings):
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    folder = out / "-".join(filter(None, (algorithm, env_id, label)))
    seeds = f"--seed={FIRST_SEED}", f"--num-seeds={SEEDS}"
    return train_or_resume(folder, algorithm, "--env", env_id, *seeds, *flags)


def row(task, figure, values, digits=2):
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    print(f"| {task} | {figure} | {np.mean(values):.{digits}f} | {each} |", flush=True)


def scores(run, name, **how):
    return np.array(run.score(EPISODES, eval_seed=1, **how)[name])


def talk(out):
    for label, settings in {"central": {}, "independent": {"independent": "all"}}.items():
        run = train(out, "maddpg", "SpeakerListener-v0", label, **settings)
        row("Speaker-listener", f"success, {label} critics", scores(run, "eval_success_rate"))


def in_mpe2(policy, **arguments):
    """The mean return over agents and episodes, from the same initial states for every policy."""
    env, total = simple_spread_v4.parallel_env(**arguments), 0.0
    for seed in range(MPE2_EPISODES):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            obs, rewards, *_ = env.step(policy(obs))
            total += np.mean(list(rewards.values()))
    return total / MPE2_EPISODES


def spread_rows(task, run, **arguments):
    row(task, "return", scores(run, "eval_return"), 1)
    row(task, "in `mpe2`", [in_mpe2(run.policy(seed), **arguments) for seed in run.seeds], 1)
    space = simple_spread_v4.parallel_env(**arguments).action_space("agent_0")
    space.seed(0)
    baselines = {"random": space.sample, "motionless": lambda: 0 * space.sample()}
    for name, act in baselines.items():
        score = in_mpe2(lambda obs, act=act: {agent: act() for agent in obs}, **arguments)
        row(task, f"{name}, in `mpe2`", [score], 1)


def spread(out):
    spread_rows("Spread", train(out, "maddpg", "Spread-v0"))


def shared(out):
    run = train(out, "maddpg", "Spread-v0", "shared", **SHARED_REPLAY)
    spread_rows("Spread, shared replay", run, N=2, continuous_actions=True)


def tag(out):
    trained, untrained = (
        train(out, "maddpg", "Tag-v0"),
        train(out, "maddpg", "Tag-v0", "0", steps=1),
    )
    for explore, mode in ((False, "deterministic"), (True, "exploring")):
        for name, predators in {"trained": trained, "untrained": untrained}.items():
            match = predators.against(trained, "agent")
            catches = scores(match, "eval_return/adversary_0", explore=explore) / CATCH_REWARD
            row("Tag", f"catches by {name} predators, {mode}", catches)


def accuracy(run, env, state):
    """The row player's accuracy in predicting the opponent's moves, in a deterministic episode."""

    def play(carried, key):
        world, seen = carried
        obs = env.spec.stack_obs(jax.tree.map(lambda leaf: leaf[None], seen))
        action = env.spec.to_env_action(run.agent.act(state, obs, (), key, explore=False)[0])
        world, outcome = env.step(
            world, {x: move[0] for x, move in action.items()}, key, env.params
        )
        return (world, outcome.obs), run.agent.predict(state, obs)["row"].argmax() == action[
            "column"
        ]

    key = jax.random.key(0)
    return jax.lax.scan(play, env.reset(key, env.params), jax.random.split(key, ROUNDS))[1].mean()


def games(out):
    def payoff(run, player="row"):
        return np.array(run.score(1)[f"eval_return/{player}"]) / ROUNDS

    task, pennies = "Matching pennies, alternating opponent", "MatchingPennies-v0"
    run, env = train(out, "i3q", pennies, opponent="alternating"), jaxrl.make_env(pennies)
    row(task, "prediction accuracy", jax.vmap(lambda x: accuracy(run, env, x))(run.agent_state), 3)
    row(task, "I3Q's payoff", payoff(run), 3)
    run = train(out, "i3q", pennies, "stateless", player="stateless", opponent="alternating")
    row(task, "a stateless learner's payoff", payoff(run), 3)

    task, run = "Prisoner's dilemma, self-play", train(out, "i3q", "PrisonersDilemma-v0")
    for player in ("row", "column"):
        row(task, f"the {player}'s payoff", payoff(run, player), 3)
    exploring = run.metrics["episode_return"][:, -10:].mean(axis=1) / ROUNDS
    row(task, "payoff while exploring", exploring, 3)


TASKS = {task.__name__: task for task in (talk, spread, shared, tag, games)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/multi_agent"))
    arguments = parser.parse_args()
    print("| Task | Metric | Mean | Seeds |\n|---|---|--:|---|")
    for name in arguments.tasks:
        TASKS[name](arguments.out)
    print(f"\nHardware: {hardware()}")
