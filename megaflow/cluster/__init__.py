"""Ray: the session, pools of devices, and groups of workers that the driver calls as one."""
