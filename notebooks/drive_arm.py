from collections import deque
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime


def drive(policy_file, goal, payload=1.0, history=4, delay=0):
    """The arm's mean distance from the goal over the last of three seconds, in radians."""
    model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("arm.xml")))
    data = mujoco.MjData(model)
    model.body("payload").mass *= payload
    mujoco.mj_setConst(model, data)
    policy = onnxruntime.InferenceSession(policy_file)

    def observe():
        return np.concatenate([goal - data.qpos, data.qpos, data.qvel, data.ctrl], dtype=np.float32)

    recent = deque([observe()] * history, maxlen=history)
    under_way = deque(maxlen=delay + 1)
    distances = []
    for _ in range(150):
        (action,) = policy.run(["action"], {"obs": np.concatenate(recent)[None]})
        under_way.append(action[0])
        data.ctrl = under_way[0]
        mujoco.mj_step(model, data, nstep=4)
        recent.append(observe())
        distances.append(np.linalg.norm(goal - data.qpos))
    return np.mean(distances[-50:])


if __name__ == "__main__":
    distance = drive("arm.onnx", goal=np.array([1.0, -0.5]), payload=4.0)
    print(f"{np.degrees(distance):.2f} degrees from the goal")
