from qtool.plugin import Network, hookimpl
from qtool_plugins.networks.convolutional import Cnn, ImpalaCnn, NatureCnn
from qtool_plugins.networks.dense import Linear, Mlp

QTOOL_API = 1


@hookimpl
def qtool_networks() -> dict[str, type[Network]]:
    return {
        "linear": Linear,
        "mlp": Mlp,
        "cnn": Cnn,
        "nature_cnn": NatureCnn,
        "impala_cnn": ImpalaCnn,
    }
