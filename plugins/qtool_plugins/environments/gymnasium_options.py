"""What a recipe says of a Gymnasium environment. Reading it imports no Gymnasium."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from qtool.plugin import Count, Options, Reference


class WrapperOptions(Options):
    id: Reference
    """A class or function, as "gymnasium.wrappers:FlattenObservation" or "my_file.py:Name"."""
    kwargs: dict[str, Any] = Field(default={})
    """Its keyword arguments, beside the environment."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_an_id(cls, value: Any) -> Any:
        if not isinstance(value, str | dict):
            raise ValueError('must be a table such as { id = "my_file.py:Name", kwargs = {} }')
        return {"id": value} if isinstance(value, str) else value

    @field_validator("id")
    @classmethod
    def _names_a_place(cls, reference: str) -> str:
        if ":" not in reference:
            place, _, name = reference.rpartition(".")
            raise ValueError(f'must be written "{place or "gymnasium.wrappers"}:{name}"')
        return reference


class GymnasiumOptions(Options):
    id: Reference
    """A registered id such as "CartPole-v1", "module:Env-v0", or a class or function as
    "my_env.py:MyEnv" or "package.module:factory"."""
    max_episode_steps: Count | None = None
    """The time limit. Left out: the environment's own. false: none."""
    kwargs: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment's constructor."""
    wrappers: list[WrapperOptions] = Field(default=[], max_length=64)
    """Applied in order, around the time limit, as in
    [{ id = "gymnasium.wrappers:TimeAwareObservation", kwargs = {} }]."""
