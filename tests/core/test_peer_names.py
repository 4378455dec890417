import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS, make_agent
from jaxrl.core import peer_names
from jaxrl.runs.config.resolve import resolve
from jaxrl.runs.config.settings import RunSettings


@pytest.mark.parametrize(
    ("algorithm", "name", "message"),
    [
        ("ppo", "n_steps", "Stable-Baselines3's name for update_every$"),
        ("td3", "n_steps", "Stable-Baselines3's name for n_step$"),
        ("sac", "ent_coef", "name for temperature$"),
        ("ppo", "num_minibatches", "CleanRL's name for batch_size, which is the size of one"),
        ("ppo", "num_timesteps", "Brax's name for steps$"),
        ("ppo", "episode_length", "Brax's name for env.max_episode_steps$"),
        ("ppo", "buffer_size", "unknown PPO setting 'buffer_size'; (did you mean|choose from)"),
    ],
)
def test_a_peers_name_for_a_setting_is_recognised(algorithm, name, message):
    with pytest.raises(jaxrl.InputError, match=message):
        resolve(algorithm, "Pendulum-v1", {name: 1})


def test_so_it_is_by_an_agents_constructor():
    with pytest.raises(jaxrl.InputError, match="Stable-Baselines3's name for replay_size"):
        jaxrl.TD3(buffer_size=10)


def test_every_name_leads_to_a_setting_that_exists():
    agents = map(make_agent, [*ALGORITHMS, "td3+her"])
    known = {name for agent in agents for name in agent.names()} | {*RunSettings.names()}
    tables = vars(peer_names)["_RENAMED"].values()
    ours = {name for table in tables for names in table.values() for name in names.split()}
    assert ours - known == {"env.max_episode_steps", "env.randomization_fn", "env.action_repeat"}
