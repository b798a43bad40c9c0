"""Test a tool behind a real gateway, with faults at the worst moments. Needs effect-gateway.

For the pytest fixture, name the plugin `effect_client.receiver.testing.plugin`.
"""

from effect_client.receiver.testing.processes import Gateway, RigError
from effect_client.receiver.testing.rig import Rig

__all__ = ["Gateway", "Rig", "RigError"]
