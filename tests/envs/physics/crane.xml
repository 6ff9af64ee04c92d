<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1" friction="0.01"/>
    <body name="arm" pos="1 0 1">
      <joint name="shoulder" axis="0 1 0" damping="0.01"/>
      <geom type="capsule" fromto="0 0 0 0.4 0 0" size="0.03"/>
      <body name="hand" pos="0.4 0 0">
        <joint name="wrist" type="ball"/>
        <geom type="capsule" fromto="0 0 0 0.2 0.1 0" size="0.03"/>
        <site name="tip" pos="0.2 0 0"/>
      </body>
    </body>
    <body name="crate" pos="0 0 0.05" euler="0 0 30">
      <freejoint/>
      <geom name="crate" type="box" size="0.2 0.2 0.05" pos="0.02 0 0"/>
      <site name="imu" size="0.5"/>
    </body>
    <body name="sled" pos="0 3 1">
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom type="sphere" size="0.1" mass="2"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" ctrllimited="true" ctrlrange="-1 1"/>
    <motor joint="rail"/>
  </actuator>
  <sensor>
    <jointpos name="unread" joint="shoulder"/>
    <framepos name="tip" objtype="site" objname="tip"/>
    <framequat name="turn" objtype="site" objname="tip"/>
    <ballquat name="wrist" joint="wrist"/>
    <gyro name="gyro" site="imu"/>
    <touch name="touch" site="imu"/>
  </sensor>
</mujoco>
