"""The ranges of packets' fields, which the codec checks."""

from typing import Annotated

from msgspec import Meta

from collector.vocabulary.kinds import NONE

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Index = Annotated[int, Meta(ge=NONE, le=2**31 - 1)]
Address = Annotated[int, Meta(ge=0)]  # msgpack holds it to 64 bits
Text = Annotated[str, Meta(max_length=4096)]
