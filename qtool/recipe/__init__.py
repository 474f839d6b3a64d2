"""From TOML to validated, frozen settings, without Keras."""
