"""A four-legged robot in MuJoCo: its model, its PD controller and the geometry of its legs.

It accepts any MJCF that is built like Unitree's dogs: a free trunk facing +x, and four legs that
each have a hinge about x and then two about y, with the knee bending backwards.
"""

import itertools
from pathlib import Path

import mujoco
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

STANCE = np.array([0.0, 0.9, -1.8])  # abduction, thigh and knee, in radians
STIFFNESS, DAMPING = 50.0, 1.0  # torque = STIFFNESS * (target - angle) - DAMPING * speed
CONTROL_SECONDS = 0.02

# The built-in robot has the Go1's lengths, masses and limits, and simpler shapes.
LEG = """
<body name="{name}_hip" pos="{x} {y} 0">
  <joint name="{name}_abduction" axis="1 0 0" range="-0.863 0.863" actuatorfrcrange="-23.7 23.7"/>
  <geom type="sphere" size="0.045" mass="0.68"/>
  <body name="{name}_thigh" pos="0 {out} 0">
    <joint name="{name}_thigh" range="-0.686 4.501" actuatorfrcrange="-23.7 23.7"/>
    <geom type="sphere" size="0.035" mass="0.72"/>
    <geom type="capsule" size="0.015" fromto="0 0 0 0 0 -0.2" mass="0.29"/>
    <body name="{name}_calf" pos="0 0 -0.213">
      <joint name="{name}_knee" range="-2.818 -0.888" actuatorfrcrange="-35.5 35.5"/>
      <geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.19" mass="0.13"/>
      <geom type="sphere" size="0.023" pos="0 0 -0.213" mass="0.07" condim="6"/>
    </body>
  </body>
</body>"""
QUADRUPED = """
<mujoco>
  <compiler angle="radian"/>
  <option cone="elliptic" impratio="10"/>
  <default><joint axis="0 1 0" armature="0.01" frictionloss="0.2"/></default>
  <worldbody>
    <body name="trunk">
      <joint type="free" armature="0" frictionloss="0"/>
      <geom type="box" size="0.19 0.047 0.057" mass="5.2"/>
      {legs}
    </body>
  </worldbody>
</mujoco>"""


def make_built_in_xml() -> str:
    legs = [
        LEG.format(name=end + side, x=0.188 * ahead, y=0.047 * left, out=0.08 * left)
        for (end, ahead), (side, left) in itertools.product(
            [("F", 1), ("R", -1)], [("R", -1), ("L", 1)]
        )
    ]
    return QUADRUPED.format(legs="".join(legs))


def compute_up_vector(poses: Array) -> Array:
    """(..., 19) -> (..., 3): the world's z axis in the trunk's frame."""
    w, x, y, z = (poses[..., i] for i in range(3, 7))
    return np.stack([2 * (x * z - w * y), 2 * (w * x + y * z), 1 - 2 * (x * x + y * y)], -1)


class Robot:
    """Legs and joints are in the file's order. A pose is MuJoCo's qpos: the trunk's position and
    quaternion, and 12 angles."""

    def __init__(self, file: str | None = None) -> None:
        if file and not (Path(file).is_file() and file.endswith(".xml")):
            raise ValueError("expected an MJCF file whose name ends in .xml")
        spec = (
            mujoco.MjSpec.from_file(file)
            if file
            else mujoco.MjSpec.from_string(make_built_in_xml())
        )
        spec.compiler.discardvisual = True
        if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
        self.read_geometry(spec.compile())
        self.add_pd_control(spec)
        self.full_model = spec.compile()
        self.training_model = self.simplify_model(spec)
        self.standing_pose = self.make_stance(upright=False)

    def read_geometry(self, model: mujoco.MjModel) -> None:
        joint_types, joint_bodies = mujoco.mjtJoint, model.jnt_bodyid
        if list(model.jnt_type) != [joint_types.mjJNT_FREE] + [joint_types.mjJNT_HINGE] * 12:
            raise ValueError(f"expected a free joint and 12 hinges, but it has {model.njnt} joints")
        data = mujoco.MjData(model)
        data.qpos[:] = [0, 0, 0, 1] + [0] * 15  # every leg straight down
        mujoco.mj_kinematics(model, data)
        hips, thighs, knees = data.xanchor[1:].reshape(4, 3, 3).swapaxes(0, 1)
        collides = (model.geom_contype | model.geom_conaffinity) > 0
        calf_geoms = [
            np.flatnonzero(collides & (model.geom_bodyid == calf)) for calf in joint_bodies[3::3]
        ]
        if not all(map(len, calf_geoms)):
            raise ValueError("each lower leg needs a geom that collides, for its foot")
        self.feet = [int(geoms[data.geom_xpos[geoms, 2].argmin()]) for geoms in calf_geoms]
        feet = data.geom_xpos[self.feet]
        self.hips, self.thighs = hips.copy(), thighs.copy()  # (4, 3), from the trunk
        self.thigh_length, self.calf_length = (thighs - knees)[0, 2], (knees - feet)[0, 2]
        self.foot_radius = model.geom_size[self.feet[0], 0]
        self.is_front, self.is_left = hips[:, 0] > 0, hips[:, 1] > 0
        self.limits = np.where(model.jnt_limited[1:], model.jnt_range[1:].T, [[-np.pi], [np.pi]])
        self.joint_names = [model.joint(i).name for i in range(1, 13)]

        # If the legs are built as expected, then angles -> feet -> angles is the identity.
        data.qpos[7:] = angles = np.tile(STANCE + [0.2, -0.1, 0.1], 4)
        mujoco.mj_kinematics(model, data)
        is_quadruped = len(set(zip(self.is_front, self.is_left, strict=True))) == 4
        is_quadruped = is_quadruped and min(self.thigh_length, self.calf_length) > 0
        if not (
            is_quadruped
            and np.allclose(self.solve_angles(data.geom_xpos[self.feet]), angles, atol=0.05)
        ):
            raise ValueError(
                "each of four legs must have a hinge about x and then two about y, hang straight "
                "down at zero, and bend its knee to negative angles"
            )

        self.max_torques = np.where(model.jnt_actfrclimited, model.jnt_actfrcrange[:, 1], np.inf)[
            1:
        ]
        for i, joint in enumerate(model.actuator_trnid[:, 0] - 1):
            is_motor = model.actuator_biastype[i] == mujoco.mjtBias.mjBIAS_NONE
            limit = model.actuator_forcerange[i, 1] if model.actuator_forcelimited[i] else np.inf
            if is_motor and model.actuator_ctrllimited[i]:
                limit = min(limit, model.actuator_ctrlrange[i, 1] * model.actuator_gainprm[i, 0])
            self.max_torques[joint] = min(
                self.max_torques[joint], limit * abs(model.actuator_gear[i, 0])
            )

    def add_pd_control(self, spec: mujoco.MjSpec) -> None:
        """Replace the file's actuators by PD control, and its sensors by the legs' positions."""
        for unused in [*spec.sensors, *spec.keys, *spec.actuators]:
            spec.delete(unused)
        for i, joint in enumerate(spec.joints[1:]):
            joint.name, body = joint.name or f"joint{i}", joint.parent
            body.name = body.name or f"link{i}"
            actuator = spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            actuator.set_to_position(kp=STIFFNESS)
            actuator.forcerange = [-self.max_torques[i], self.max_torques[i]]
            position, frame = mujoco.mjtSensor.mjSENS_FRAMEPOS, mujoco.mjtObj.mjOBJ_XBODY
            spec.add_sensor(type=position, objtype=frame, objname=body.name)
        substeps = max(4, round(CONTROL_SECONDS / spec.option.timestep))
        spec.option.timestep = CONTROL_SECONDS / substeps

    def simplify_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        """For training: a longer time step, no joint friction, and only foot-floor contacts."""
        model = spec.compile()
        is_floor = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        model.geom_contype[:], model.geom_conaffinity[:] = is_floor, 0
        model.geom_conaffinity[self.feet] = 1
        model.body_contype[:], model.body_conaffinity[:] = 0, 0  # a first filter, by body
        model.body_contype[model.geom_bodyid[is_floor]] = 1
        model.body_conaffinity[model.geom_bodyid[self.feet]] = 1
        model.dof_frictionloss[:] = 0
        options, flags = model.opt, mujoco.mjtDisableBit
        options.timestep, options.tolerance, options.impratio = CONTROL_SECONDS / 2, 1e-3, 2
        # Implicit damping adds timestep * DAMPING / 2 to a joint's effective inertia.
        excess = (options.timestep - self.full_model.opt.timestep) * DAMPING / 2
        model.dof_armature[6:] = (model.dof_armature[6:] - excess).clip(0)
        options.disableflags |= flags.mjDSBL_ISLAND | flags.mjDSBL_WARMSTART
        return model

    def enable_paw_collisions(self, model: mujoco.MjModel) -> None:
        """Let the front feet of a copy of the training model collide with the hind legs."""
        paws = np.array(self.feet)[self.is_front]
        hind_links = model.jnt_bodyid[1:].reshape(4, 3)[~self.is_front]
        obstacles = np.isin(model.geom_bodyid, hind_links) & (self.full_model.geom_contype > 0)
        model.geom_conaffinity[paws] |= 2
        model.body_conaffinity[model.geom_bodyid[paws]] |= 2
        model.geom_contype[obstacles] |= 2
        model.body_contype[hind_links] |= 2

    def solve_angles(self, feet: Array) -> Array:
        """Inverse kinematics: (..., 4, 3) in the trunk's frame -> (..., 12), within the limits."""
        x = feet[..., 0] - self.thighs[:, 0]
        y, z = np.moveaxis(feet[..., 1:] - self.hips[:, 1:], -1, 0)
        offset = self.thighs[:, 1] - self.hips[:, 1]
        # Abduction is singular for a foot on its axis, so the foot's depth has a lower bound.
        below = np.maximum(-z, 0.5 * self.thigh_length)
        abduction = np.arctan2(y, below) - np.arcsin(
            offset / np.maximum(np.hypot(y, below), abs(offset))
        )
        down = y * np.sin(abduction) - z * np.cos(abduction)  # in the leg's plane
        a, b = self.thigh_length, self.calf_length
        knee = -np.arccos(np.clip((x**2 + down**2 - a**2 - b**2) / (2 * a * b), -1, 1))
        knee = knee.clip(*self.limits[:, 2::3])
        thigh = np.arctan2(-x, down) - np.arctan2(b * np.sin(knee), a + b * np.cos(knee))
        angles = np.stack([abduction, thigh, knee], -1).reshape(*x.shape[:-1], 12)
        return angles.clip(*self.limits)

    def locate_feet(self, angles: Array) -> Array:
        """The inverse of `solve_angles`: (..., 12) -> (..., 4, 3) in the trunk's frame."""
        abduction, thigh, knee = (angles[..., i::3].astype(np.float32) for i in range(3))
        a, b, offset = self.thigh_length, self.calf_length, self.thighs[:, 1] - self.hips[:, 1]
        x = self.thighs[:, 0] - a * np.sin(thigh) - b * np.sin(thigh + knee)
        down = a * np.cos(thigh) + b * np.cos(thigh + knee)  # in the leg's plane
        y = self.hips[:, 1] + offset * np.cos(abduction) + down * np.sin(abduction)
        z = self.hips[:, 2] + offset * np.sin(abduction) - down * np.cos(abduction)
        return np.stack([x, y, z], -1)

    def get_foot_heights(self, poses: Array) -> Array:
        """(..., 19) -> (..., 4): each foot's clearance above the floor."""
        offsets = self.locate_feet(poses[..., 7:]) @ compute_up_vector(poses)[..., None]
        return poses[..., 2:3] + offsets[..., 0] - self.foot_radius

    def compute_velocities(self, poses: Array) -> Array:
        """(T + 1, 19) -> (T, 18): MuJoCo's qvel, by finite differences."""
        velocities = np.zeros((len(poses) - 1, 18))
        for velocity, previous, pose in zip(velocities, poses[:-1], poses[1:], strict=True):
            mujoco.mj_differentiatePos(self.full_model, velocity, CONTROL_SECONDS, previous, pose)
        return velocities

    def locate_joints(self, poses: Array) -> Array:
        """Forward kinematics: (T, 19) -> (T, 4, 4, 3), each leg's hip, thigh, knee and foot."""
        data, points = mujoco.MjData(self.full_model), np.empty((len(poses), 4, 4, 3))
        for pose, legs in zip(poses, points, strict=True):
            data.qpos[:] = pose
            mujoco.mj_kinematics(self.full_model, data)
            legs[:, :3], legs[:, 3] = data.xanchor[1:].reshape(4, 3, 3), data.geom_xpos[self.feet]
        return points

    def make_stance(self, upright: bool) -> Array:
        """The pose that episodes start in: on all fours, or on the hind legs with arms down."""
        pose = np.array([0, 0, 0, 1, 0, 0, 0, *np.tile(STANCE, 4)])
        if upright:
            pose[3:7] = np.array([1, 0, -1, 0]) / np.sqrt(2)
            pose[8::3] += np.pi / 2
        pose[2] = self.foot_radius - self.locate_joints(pose[None])[0, :, 3, 2].min()
        return pose
