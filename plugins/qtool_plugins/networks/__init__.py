from qtool.plugin import Network, hookimpl
from qtool_plugins.networks.dense import Linear, Mlp


@hookimpl
def qtool_networks() -> dict[str, type[Network]]:
    return {"linear": Linear, "mlp": Mlp}
