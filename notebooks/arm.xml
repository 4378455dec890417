<mujoco model="arm">
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="0.3" armature="0.02"/>
    <geom type="capsule" size="0.025" contype="0" conaffinity="0" rgba="0.8 0.3 0.35 1"/>
  </default>
  <worldbody>
    <geom type="plane" size="0 0 1" rgba="0.75 0.77 0.8 1"/>
    <geom name="post" fromto="0 0.06 0 0 0.06 0.8" rgba="0.3 0.3 0.35 1"/>
    <body name="goal" mocap="true">
      <geom type="sphere" pos="0 -0.07 0" size="0.03" rgba="0.2 0.7 0.4 1"/>
    </body>
    <body name="upper_arm" pos="0 0 0.8">
      <joint name="shoulder"/>
      <geom fromto="0 0 0 0 0 -0.3" mass="0.5"/>
      <body name="forearm" pos="0 0 -0.3">
        <joint name="elbow"/>
        <geom fromto="0 0 0 0 0 -0.3" mass="0.3"/>
        <body name="payload" pos="0 0 -0.3">
          <geom type="sphere" size="0.05" mass="0.5" rgba="0.9 0.7 0.2 1"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" gear="20" ctrlrange="-1 1"/>
    <motor joint="elbow" gear="10" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
