import itertools
import json
import os
import pickle
from dataclasses import replace

import job_runner
import model_fixtures
import mujoco
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import lagoon
from benchmarks import lagoon_condition
from demos.lagoon import features, goals, motions, plain_pickle, quadruped, recipes, retarget
from demos.lagoon.environment import REST_STEPS, Environment, Reference
from demos.lagoon.experiment import Experiment
from demos.lagoon.options import Options
from demos.lagoon.pipeline import find_motion, run
from demos.lagoon.robot import Robot, make_built_in_xml
from runtime import resumable

WALK = motions.procedural(1, speed=1.2)


@pytest.fixture(scope="module")
def robot():
    return Robot()


def make_poses(motion, robot, upright=False):
    return retarget.retarget_motion(retarget.resample_motion(motion), robot, upright)


def make_environment(robot, count, recipe=recipes.GROUND, upright=False, motion=WALK):
    reference = Reference(make_poses(motion, robot, upright), robot, recipe)
    return Environment(reference, robot.make_stance(upright), count, quadruped.RANDOMIZED)


def test_matching_is_the_best_of_all_matchings():
    torch.manual_seed(0)
    for case in range(300):
        H, T = torch.randint(1, 6, (2,)).tolist()
        # Few values give ties and zeros, and the signed ones give pairs that are best left out.
        similarity = [torch.rand(H, T), torch.randint(3, (H, T)) / 2, torch.randn(H, T)][case % 3]
        table = similarity.tolist()
        best = max(
            sum(table[i][j] for i, j in zip(frames, steps, strict=True))
            for k in range(min(H, T) + 1)
            for frames in itertools.combinations(range(H), k)
            for steps in itertools.combinations(range(T), k)
        )
        pairs = lagoon.optimal_matching(similarity)
        assert all(a < c and b < d for (a, b), (c, d) in itertools.pairwise(pairs))
        assert sum(table[i][j] for i, j in pairs) == pytest.approx(best, abs=1e-5)


def test_matching_skips_a_frame_and_is_the_same_in_a_batch():
    similarity = torch.tensor([[0.9, 0.8, 0.1, 0.1], [0.1, 0.1, 0, 0], [0.1, 0.95, 0.2, 0.1]])
    assert lagoon.optimal_matching(similarity) == [(0, 0), (2, 1)]
    batch = torch.rand(5, 9, 14, generator=torch.Generator().manual_seed(0))
    assert lagoon.match_frames(batch).tolist() == [
        lagoon.match_frames(one[None])[0].tolist() for one in batch
    ]


def test_critic_inputs_describe_the_next_match():
    inputs = lagoon.describe_next_match(
        torch.tensor([[-1, 0, -1, -1, 2, -1]]), torch.tensor([[5.0], [6], [7]])
    )
    assert inputs[0, :, 0].tolist() == [5, 5, 7, 7, 7, 0]
    assert inputs[0, :, 1].expm1().round().tolist() == [1, 0, 2, 1, 0, 0]
    assert inputs[0, :, 2].tolist() == [1, 1, 1, 1, 1, 0]


def test_matching_ignores_a_delay_and_a_fall_ends_the_reward():
    frames = 10 * torch.arange(4.0)[:, None]
    states = 10 * torch.tensor([0.0, 0, 0, 1, 2, 3]).expand(2, 6)[..., None]
    standing = torch.tensor([[True] * 6, [True] * 4 + [False] * 2])
    episodes = lagoon.Episodes(None, None, None, states, standing)
    assert lagoon.imitation_reward(frames, episodes, False)[0].sum(1).tolist() == [4, 2]
    assert lagoon.imitation_reward(frames, episodes, True)[0].sum(1).round().tolist() == [2, 1]
    assert episodes.action_mask.sum(1).tolist() == [6, 5]


def test_truncated_episode_is_matched_to_its_own_time_span():
    frames, standing = 10 * torch.arange(9.0)[:, None], torch.ones(2, 3, dtype=torch.bool)
    states = 10 * torch.tensor([[3.0, 4, 5], [7, 8, 8]])[..., None]  # one step late; on time
    episodes = lagoon.Episodes(
        torch.zeros(2, 4, 0), None, None, states, standing, torch.tensor([4, 7])
    )
    reward, matched = lagoon.imitation_reward(frames, episodes, by_clock=False)
    assert matched.tolist() == [[-1, 4, 5], [7, 8, 8]] and reward.sum(1).tolist() == [2, 3]
    next_frames = lagoon.make_critic_inputs(frames, episodes, matched, True)[..., 1]
    assert next_frames.tolist() == [[40, 40, 50, 70], [70, 80, 80, 80]]
    reward, matched = lagoon.imitation_reward(frames, episodes, by_clock=True)
    assert matched[0].tolist() == [4, 5, 6] and reward.sum(1).round().tolist() == [0, 3]


def test_noise_has_the_configured_deviation_and_correlation():
    torch.manual_seed(0)
    settings = lagoon.Settings(noise=0.5, noise_correlation=0.6)
    noise = lagoon.Actor(1, torch.zeros(1, 1), torch.zeros(1, 1), settings).sample_noise(9, 9999)
    assert noise[-1].std().item() == pytest.approx(0.5, abs=0.02)
    assert noise[-2:, :, 0].corrcoef()[0, 1].item() == pytest.approx(0.6, abs=0.03)
    for name, value in (
        ("noise_correlation", 1),
        ("final_noise", 0),
        ("horizon", 0),
        ("seek_fraction", 2),
    ):
        with pytest.raises(ValueError, match=f"{name} must be"):
            lagoon.Settings(**{name: value})


def test_tracking_adversarial_differs_from_lagoon_only_in_the_matching(robot, monkeypatch):
    def train_weights(method):
        torch.manual_seed(0)
        body, settings = make_environment(robot, 2), lagoon.Settings(method, 40, horizon=8)
        return lagoon.train(body, body.reference.frames, settings).network[0].weight

    expected = train_weights("tracking_adversarial")
    assert not any(train_weights(method).equal(expected) for method in ("lagoon", "tracking"))
    reward = lagoon.imitation_reward
    monkeypatch.setattr(lagoon, "imitation_reward", lambda *args: reward(*args[:2], True))
    assert train_weights("lagoon").equal(expected)


def test_seek_restarts_only_fallen_and_finished_robots(robot):
    body = make_environment(robot, 24)
    _, steps = body.seek(0)
    poses, is_inside = body.get_poses()[:, 0], steps > 0
    assert 0 < is_inside.sum() < 24 and (poses[~is_inside, :7] == body.stance[:7]).all()
    expected = body.reference.initial_poses[steps[is_inside].numpy() - 1]
    np.testing.assert_allclose(poses[is_inside], expected, atol=0.05)
    body.step(body.reference_actions[steps])
    body.fallen[0], body.frame_indices[1] = True, len(body.reference.poses)
    state = body.state.copy()
    assert body.seek(0.1)[1][2:].equal(steps[2:] + 1)
    assert (body.state != state).any(1).tolist() == [True] * 2 + [False] * 22


def test_assist_is_off_for_the_rest_of_training(robot):
    def simulate_step(recipe, progress):
        body = make_environment(robot, 2, recipe)
        body.reset()
        body.seek(progress)
        return body.step(torch.ones(2, 12))[0]

    expected = simulate_step(recipes.GROUND, 0.1)
    assert not simulate_step(recipes.AERIAL, 0.1).equal(expected)
    assert simulate_step(recipes.AERIAL, recipes.AERIAL.assist_end).equal(expected)


def test_upright_training_has_paw_collisions(robot):
    def count_contacts(recipe):
        model = make_environment(robot, 1, recipe, upright=True).models[0]
        data = mujoco.MjData(model)
        data.qpos[2], data.qpos[7:] = (
            1,
            robot.solve_angles(robot.thighs[[2, 3, 2, 3]] - [0, 0, 0.03]),
        )
        mujoco.mj_forward(model, data)
        return data.ncon

    assert count_contacts(recipes.UPRIGHT) > count_contacts(recipes.GROUND) == 0


def test_condition_finds_floating_and_sliding(robot):
    standing = np.tile(robot.standing_pose, (12, 1))
    floating, sliding = standing.copy(), standing.copy()
    floating[:, 2] += 0.1
    sliding[:, 0] = 0.01 * np.arange(12)
    for poses, expected in (standing, [0, 0]), (floating, [1, 0]), (sliding, [0, 0.5]):
        measured = lagoon_condition.measure_violations(poses, robot)
        assert list(measured.values()) == pytest.approx(expected, abs=1e-6)


def test_gae_matches_the_reference_loop():
    rewards, values = torch.randn(2, 3, 13, generator=torch.Generator().manual_seed(0))
    rewards = rewards[:, :12]
    expected, advantage, next_value = torch.zeros(3, 12), 0, values[:, 12]
    for t in reversed(range(12)):
        advantage = rewards[:, t] + 0.9 * next_value - values[:, t] + 0.9 * 0.8 * advantage
        expected[:, t], next_value = advantage, values[:, t]
    torch.testing.assert_close(lagoon.compute_gae(rewards, values, 0.9, 0.8), expected)


def test_the_example_in_the_docs_learns_with_the_file_alone(tmp_path):
    assert float(job_runner.run_example("lagoon", ["lagoon.py"], "", tmp_path)) > 0.8


def test_inverse_kinematics_undoes_mujocos_forward_kinematics(robot):
    poses = np.tile(robot.make_stance(False), (200, 1))
    poses[:, 7:] += np.random.default_rng(0).uniform(-0.35, 0.35, (200, 12))
    feet = robot.locate_joints(poses)[:, :, 3] - poses[:, None, :3]
    np.testing.assert_allclose(robot.solve_angles(feet), poses[:, 7:], atol=1e-6)
    np.testing.assert_allclose(robot.locate_feet(poses[:, 7:]), feet, atol=1e-6)
    poses[:, 3:7] = Rotation.random(200, 0).as_quat(scalar_first=True)
    expected = robot.locate_joints(poses)[:, :, 3, 2] - robot.foot_radius
    np.testing.assert_allclose(robot.get_foot_heights(poses), expected, atol=1e-6)


def test_retargeting_keeps_the_meaning(robot):
    def get_goals(upright=False, **motion):
        return goals.select_goals(
            make_poses(motions.procedural(2, **motion), robot, upright), robot
        )

    amounts = {"speed": 1, "turn": 2, "crouch": 0.4, "arm": 2.5}
    found = [goal for name, amount in amounts.items() for goal in get_goals(**{name: amount})]
    assert found == ["distance", "turn", "crouch", "paw"]
    assert get_goals(upright=True, arm=2.5).keys() == {"paw", "upright"}
    back = make_poses(motions.procedural(2, speed=-1), robot)
    assert back[-1, 0] < -0.5
    np.testing.assert_allclose(back[:, 7:10], back[:, 16:19], atol=1e-6)  # diagonal legs: a trot
    assert goals.compute_heading(make_poses(motions.procedural(2, turn=2), robot))[
        -1
    ] == pytest.approx(114, abs=2)
    wave = motions.procedural(2, arm=2.5)
    for motion, leg in (wave, 0), (motions.mirror_motion(wave), 1):  # front right, then front left
        assert robot.locate_joints(make_poses(motion, robot))[:, :, 3, 2].max(0).argmax() == leg


@pytest.mark.parametrize("upright", [False, True])
def test_a_standing_human_stands_on_the_floor(robot, upright):
    feet = robot.locate_joints(make_poses(motions.procedural(1), robot, upright))[:, :, 3, 2]
    np.testing.assert_allclose(feet[:, 2 * upright :], robot.foot_radius, atol=0.005)


def test_features_are_invariant_to_position_and_heading(robot):
    poses, turn = (
        make_poses(motions.procedural(1, speed=1, turn=1), robot),
        Rotation.from_rotvec([0, 0, 2]),
    )
    moved = poses.copy()
    moved[:, :3] = turn.apply(poses[:, :3]) + [3, -1, 0]
    moved[:, 3:7] = (turn * Rotation.from_quat(poses[:, 3:7], scalar_first=True)).as_quat(
        scalar_first=True
    )
    frames = Reference(poses, robot, recipes.GROUND).frames
    np.testing.assert_allclose(Reference(moved, robot, recipes.GROUND).frames, frames, atol=1e-6)
    yaw_rates = frames[:, -1] * recipes.GROUND.scales["yaw rate"]
    assert yaw_rates[1:-REST_STEPS].mean() == pytest.approx(1 / 0.95, rel=0.01)
    assert yaw_rates[-REST_STEPS:].abs().max() < 1e-6


def test_success_is_bounded_on_both_sides_and_needs_no_fall(robot):
    def is_success(clip, actual, has_fallen=False):
        clip, actual = (make_poses(motions.procedural(2, **m), robot) for m in (clip, actual))
        return goals.is_success(
            goals.measure_episode(actual, clip, robot), goals.select_goals(clip, robot), has_fallen
        )

    for name, amount in ("speed", 1), ("turn", 3), ("crouch", 0.4):
        assert is_success({name: amount}, {name: amount})
        assert not is_success({name: amount}, {name: amount}, has_fallen=True)
        assert not is_success({name: amount}, {name: 0.6 * amount})
        assert not is_success({name: amount}, {name: -amount})
        assert is_success({name: amount}, {name: 0.85 * amount})
        assert is_success({name: amount}, {name: 1.15 * amount})
        assert not is_success({name: amount}, {name: 1.4 * amount})


def simulate_action(robot, action, steps=25, **settings):
    body = quadruped.Quadrupeds(robot, robot.make_stance(False), 3, **settings)
    body.reset()
    return body, [body.step(torch.tensor(action).expand(3, 12)) for _ in range(steps)][-1]


@pytest.mark.parametrize("full", [False, True])
def test_a_robot_stands_and_a_folded_one_falls(robot, full):
    body, (observation, fallen) = simulate_action(
        robot, 0.0, use_full_model=full, ranges=quadruped.NOMINAL
    )
    assert not fallen.any() and np.allclose(body.get_poses()[:, -1, 2], 0.27, atol=0.02)
    torch.testing.assert_close(
        observation[:, 24:27], torch.tensor([0, 0, -3.0]).expand(3, 3), atol=0.2, rtol=0
    )
    assert simulate_action(robot, [0, 3.0, 0] * 4, use_full_model=full)[1][1].all()


def test_nan_actions_are_refused(robot):
    with pytest.raises(ValueError, match="NaN"):
        simulate_action(robot, torch.nan)


def test_only_the_actors_learning_rate_is_lowered_above_the_kl_limit(robot):
    torch.manual_seed(0)
    body = make_environment(robot, 8, motion=motions.procedural(1))
    frames, settings = body.reference.frames, lagoon.Settings(noise=0.01, minibatch=16)
    actor, critic = lagoon.make_actor(body, len(frames), settings), lagoon.make_mlp(42, 8, 1)
    optimizers, episodes = (
        lagoon.make_optimizers(actor, critic),
        lagoon.play(actor, body, horizon=20),
    )
    inputs, rewards = episodes.inputs[..., :42], torch.randn(8, 20)
    lagoon.run_ppo_update(actor, critic, optimizers, episodes, inputs, rewards, 3e-3, settings)
    for actor_group, critic_group in (optimizer.param_groups for optimizer in optimizers):
        assert actor_group["lr"] < 3e-4 and critic_group["lr"] == 3e-3
    assert all(parameter.isfinite().all() for parameter in actor.parameters())


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_matches_torchs(shape):
    torch.manual_seed(0)
    actual, expected = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = [
        lagoon.Muon([actual], {"lr": 1.0}),
        torch.optim.Muon([expected], 1.0, 0, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradient in torch.randn(4, *shape):
        actual.grad, expected.grad = gradient, gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.04 * expected.norm()  # torch's is in bfloat16


def test_each_parameter_has_one_optimizer():
    actor = lagoon.Actor(3, torch.zeros(1, 1), torch.zeros(1, 2), lagoon.Settings())
    muon, adam = (o.param_groups[0]["params"] for o in lagoon.make_optimizers(actor))
    assert [tuple(weight.shape) for weight in muon] == [(96, 4), (48, 96)]
    assert sorted(map(id, muon + adam)) == sorted(map(id, actor.parameters()))


def test_whole_episodes_follow_the_short_ones(robot, monkeypatch):
    body, batches, play = make_environment(robot, 2, recipes.AERIAL), [], lagoon.play

    def record_batch(*args, **kwargs):
        batches.append(play(*args, **kwargs))
        return batches[-1]

    monkeypatch.setattr(lagoon, "play", record_batch)
    frames = body.reference.frames
    lagoon.train(body, frames, lagoon.Settings(steps=100, horizon=8, seek_fraction=0.3))
    assert batches[0].start_steps is not None and batches[0].standing.shape[1] <= 12
    assert batches[-1].start_steps is None and body.assist_strength == 0
    assert batches[-1].standing.shape[1] == round(1.5 * len(frames))


def test_only_a_foot_on_the_floor_slips_and_the_target_is_zero(robot):
    poses = np.tile(robot.standing_pose, (3, 1))
    poses[:, 0] = 0.01 * np.arange(3)
    np.testing.assert_allclose(features.compute_foot_slip(poses, robot), 0.5, atol=1e-4)
    assert not Reference(poses, robot, recipes.TRAVEL).frames[:, features.SLIP_COLUMNS].any()
    body = Environment(Reference(poses, robot, recipes.TRAVEL), poses[0], 1, quadruped.NOMINAL)
    body.history = list(poses[:, None])
    np.testing.assert_allclose(body.features()[..., features.SLIP_COLUMNS], 0.5 / 0.6, atol=1e-4)
    poses[:, 2] += 0.02
    assert not features.compute_foot_slip(poses, robot).any()


def test_pushes_are_rare_horizontal_and_bounded(robot):
    body = make_environment(robot, 50, recipes.UPRIGHT)
    changes = []
    for _ in range(100):
        body.state[:] = 0
        body.push_trunk()
        changes.append(body.state[:, quadruped.VELOCITY].copy())
    changes = np.concatenate(changes)
    assert 0.2 < np.abs(changes).max() <= 0.25 and not changes[:, 2:].any()
    assert changes.any(1).mean() == pytest.approx(0.03, abs=0.01)


def test_floor_penetration_is_not_paw_height(robot):
    poses = np.tile(robot.standing_pose, (2, 1))
    poses[:, 9] -= 0.6  # one knee
    poses[:, 2] -= 0.015
    expected = robot.get_foot_heights(poses).max()
    assert goals.measure_episode(poses, poses, robot)["paw"] == pytest.approx(expected)


def test_simulation_is_independent_of_threads_and_applies_the_delay(robot):
    poses = [
        simulate_action(robot, 0.3, thread_count=threads)[0].get_poses()[:, 1:]
        for threads in (1, 2)
    ]
    np.testing.assert_array_equal(*poses)
    late = quadruped.Ranges(delay=(0.04, 0.04))
    still, moved = (
        simulate_action(robot, action, 3, ranges=late)[0].get_poses()[:, 1:]
        for action in (0.0, 0.5)
    )
    assert (still == moved).all((0, 2)).tolist() == [True, True, False]


def test_the_real_go1_has_the_built_in_robots_size(robot):
    go1 = Robot(str(model_fixtures.find_data_file("unitree_go1/go1_nomesh.xml")))
    pose = robot.make_stance(False)[None]
    np.testing.assert_allclose(go1.locate_joints(pose), robot.locate_joints(pose), atol=1e-3)
    np.testing.assert_allclose(go1.max_torques, robot.max_torques, atol=0.1)
    assert go1.full_model.body_mass.sum() == pytest.approx(
        robot.full_model.body_mass.sum(), abs=0.05
    )
    assert not simulate_action(go1, 0.0, use_full_model=True)[1][1].any()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('axis="1 0 0"', 'axis="0 0 1"', "hinge about x"),
        ("-2.818 -0.888", "0.888 2.818", "negative angles"),
        ('<joint type="free" armature="0" frictionloss="0"/>', "", "free joint"),
        ("</mujoco>", "", "XML"),
    ],
)
def test_other_robots_are_refused(tmp_path, old, new, message):
    (tmp_path / "robot.xml").write_text(make_built_in_xml().replace(old, new))
    with pytest.raises(ValueError, match=f"--robot .*{message}"):
        Experiment(Options(robot=str(tmp_path / "robot.xml")), WALK)


def test_a_motors_control_range_limits_its_torque(tmp_path):
    motor = '<actuator><motor joint="FL_knee" gear="2" ctrlrange="-5 5"/></actuator></mujoco>'
    (tmp_path / "robot.xml").write_text(make_built_in_xml().replace("</mujoco>", motor))
    assert Robot(str(tmp_path / "robot.xml")).max_torques[2::3].tolist() == [35.5, 10, 35.5, 35.5]


def test_mdms_results_are_read(tmp_path):
    samples = np.stack([WALK, -WALK, 1.1 * WALK]).astype(np.float32).transpose(0, 2, 3, 1)
    content = {"motion": samples, "text": ["A person walks.", "x", "A person walks."]}
    content |= {
        "lengths": np.array([20, 20, 15]),
        "num_samples": np.int64(3),
        "names": np.array(["é"]),
    }
    np.save(tmp_path / "results.npy", content)
    options = {"motions": str(tmp_path / "results.npy"), "command": "walks"}
    np.testing.assert_allclose(find_motion(Options(**options))[1], WALK, atol=1e-6)
    np.testing.assert_allclose(
        find_motion(Options(**options, repetition=1))[1], 1.1 * WALK[:15], atol=1e-6
    )
    assert plain_pickle.load_npy(tmp_path / "results.npy")["names"].tolist() == ["é"]
    with pytest.raises(ValueError, match="give --command"):
        find_motion(Options(motions=options["motions"]))


def test_pickle_cannot_execute_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "a.npy", {"motion": Call()})
    (tmp_path / "b.npy").write_bytes(pickle.dumps(Call()))
    for name, cause in ("a.npy", "it would call posix.mkdir"), ("b.npy", "not a .npy"):
        with pytest.raises(ValueError, match=cause):
            motions.read_file(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("motion", "message"),
    [
        (np.zeros((40, 263)), "new_joints"),
        (WALK[:3], "3 frames"),
        (np.tile(WALK, (21, 1, 1)), "420 frames"),
        (WALK * 100, "meters"),
        (WALK * np.nan, "NaN"),
        (WALK - [0, 0.9, 0], "floor"),
        (WALK[..., [0, 2, 1]], "y must be up"),
    ],
)
def test_bad_clips_are_refused(tmp_path, motion, message):
    np.save(tmp_path / "clip.npy", motion)
    with pytest.raises(ValueError, match=f"clip.npy: .*{message}"):
        run(Options(motions=str(tmp_path / "clip.npy"), steps=1, out=str(tmp_path / "out")))
    assert not (tmp_path / "out").exists()


def test_captions_come_from_an_index_or_from_text_files(tmp_path):
    for directory in "new_joints", "texts":
        (tmp_path / directory).mkdir()
    np.save(tmp_path / "new_joints/1.npy", WALK)
    (tmp_path / "texts/1.txt").write_text("a man walks#a/DET#0.0#0.0\nhe steps#he/PRON#0.5#1.0\n")
    assert [clip.caption for clip in motions.read_directory(tmp_path / "new_joints")] == [
        "a man walks"
    ]
    (tmp_path / "new_joints/index.csv").write_text("\ufeffFile;Text\r\n1.npy;strolls\r\n")
    (clip,) = motions.read_directory(tmp_path / "new_joints")
    assert clip.caption == "strolls" and (clip.load() == WALK).all()


@pytest.mark.slow
def test_retrieval_with_the_real_encoder():
    def find_caption(text):
        clip = motions.retrieve_clip(text, motions.BUILT_IN)
        return clip.caption + " (mirrored)" * ("mirrored" in clip.source)

    assert find_caption("Step backward") == "walk backwards"
    assert find_caption("crouch") == "crouch down"
    assert find_caption("turn right") == "turn around to the left (mirrored)"
    with pytest.raises(ValueError, match="no caption is like 'make coffee'; the nearest are '"):
        find_caption("make coffee")
    with pytest.raises(ValueError, match="no caption"):
        motions.retrieve_clip("walk backwards", motions.BUILT_IN[:1])


def test_the_command_writes_an_animation_and_a_policy_that_loads_alone(tmp_path):
    generator = tmp_path / "mine.py"
    generator.write_text(
        "from demos.lagoon.motions import *\ndef make(text): return procedural(0.5, int(text[-1]))"
    )
    out = tmp_path / "out"
    options = Options(
        "go at 3", generator=f"{generator}:make", steps=300, robots=4, episodes=2, out=str(out)
    )
    results = run(options)
    assert list(results["goals"]) == ["distance"] and len(results["table"]) == 4
    with Image.open(out / "motion.gif") as gif:
        assert gif.size == (720, 240) and gif.n_frames == 17
    layout = json.loads((out / "lagoon.json").read_text())
    observation = torch.randn(5, sum(part["size"] for part in layout["observation"]))
    step = torch.tensor([0, 1, 2, 20, 999])
    actor, _ = Experiment(options, find_motion(options)[1]).train_policy("lagoon")
    exported = torch.export.load(out / "lagoon.pt2").module()
    torch.testing.assert_close(exported(observation, step), actor(observation, step))
    torch.testing.assert_close(exported(observation[:1], step[:1]), actor(observation, step)[:1])


@pytest.mark.parametrize("suffix", ["", " policy"])
def test_resume_keeps_the_policies_of_an_earlier_release(tmp_path, monkeypatch, capsys, suffix):
    monkeypatch.setattr("demos.lagoon.pipeline.animation.write_animation", lambda *args: None)
    monkeypatch.setattr("demos.lagoon.pipeline.TESTS", ["full model"])
    exported = {}
    monkeypatch.setattr(Experiment, "export_policy", lambda _, a, p: exported.update({p.stem: a}))
    np.save(tmp_path / "clip.npy", WALK[:10])
    out = tmp_path / "out"
    options = Options(
        motions=str(tmp_path / "clip.npy"), steps=1, robots=1, episodes=1, out=str(out)
    )
    assert run(options)["trained_by_earlier_release"] == []

    checkpoint = torch.load(out / "checkpoint.pt")
    (_, history), random_states = checkpoint["results"].pop("lagoon actor")
    weights = lagoon.Actor(42, torch.ones(9, 2), torch.ones(9, 12), lagoon.Settings()).state_dict()
    if not suffix:
        del weights["feedforward"]
    result = (weights, history) if suffix else (weights, 9, history)
    checkpoint["results"]["lagoon" + suffix] = result, random_states
    checkpoint["states"]["tracking" + suffix] = {"objects": {"actor": weights}}
    torch.save(checkpoint, out / "checkpoint.pt")
    results = run(replace(options, resume=True, methods=("lagoon", "tracking")))
    assert results["trained_by_earlier_release"] == ["lagoon"]
    assert exported["lagoon"].feedforward.any() == bool(suffix)
    expected = weights["network.0.weight"]
    assert exported["lagoon"].network[0].weight.equal(expected)
    assert 0 < (exported["tracking"].network[0].weight - expected).abs().max() < 0.02
    assert "tracking: training an earlier release's unfinished policy" in capsys.readouterr().out


def test_stored_options_are_identified_by_the_commands_package(tmp_path):
    def restore_seed(command):
        stored = {"format_version": 2, "command": command, "options": {"seed": 7}}
        (tmp_path / resumable.SETTINGS_NAME).write_text(json.dumps(stored))
        return resumable.restore_options(Options(out=str(tmp_path), resume=True), []).seed

    assert restore_seed("demos.lagoon.main") == 7
    with pytest.raises(ValueError, match="a run of another command"):
        restore_seed("demos.red.main")


def test_recipe_depends_on_the_clip_and_not_on_the_goals_flag():
    def get_settings(motion, **flags):
        environment, settings = Experiment(Options(**flags), motion).make_environment("tracking")
        assert settings.method == "tracking"
        return environment.reference.recipe.vertical_assist > 0, settings.steps

    jump = WALK + np.sin(np.linspace(0, np.pi, len(WALK)))[:, None, None] * [0, 0.5, 0]
    assert get_settings(WALK, goals=("jump",)) == (False, 1_500_000)
    assert get_settings(jump, goals=("distance",)) == (True, 1_500_000)
    assert get_settings(WALK, upright=True) == (False, 3_000_000)
    assert get_settings(motions.procedural(2, speed=1, turn=2, arm=2.5)) == (False, 3_000_000)
    assert get_settings(WALK, steps=7) == (False, 7)


def test_whole_episodes_are_for_clips_that_travel_and_fit_a_batch():
    def get_seek_fraction(distance, batch_frame_count):
        recipe = recipes.select_recipe("lagoon", False, {"distance": distance}, batch_frame_count)
        return recipe.settings.seek_fraction

    assert get_seek_fraction(2, 48 * 250) < 1
    assert get_seek_fraction(0.4, 48 * 250) == get_seek_fraction(2, 48 * 1000) == 1
