"""PPO on CartPole in DI-engine's parallel form. It runs under `muster run`, and as a script."""

from easydict import EasyDict

main_config = EasyDict(
    exp_name="cartpole_di_engine",
    env=dict(collector_env_num=4, evaluator_env_num=5, n_evaluator_episode=10, stop_value=195),
    policy=dict(
        cuda=False,
        action_space="discrete",
        model=dict(obs_shape=4, action_shape=2, encoder_hidden_size_list=[64, 64]),
        learn=dict(epoch_per_collect=4, batch_size=64, learning_rate=1e-3, value_norm=True),
        collect=dict(n_sample=256, discount_factor=0.95, collector=dict(collector_num=2)),
        eval=dict(evaluator=dict(eval_freq=64)),
    ),
)
create_config = EasyDict(env=dict(type="cartpole"), env_manager=dict(type="base"), policy=dict(type="ppo_command"))
system_config = EasyDict(communication_mode="auto", learner_gpu_num=1)

if __name__ == "__main__":
    from muster.entry import parallel_pipeline

    parallel_pipeline([main_config, create_config, system_config], seed=0)
