"""The JSON records that we store: each names its format version, and keeps unknown keys."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rewardcli.errors import RewardDataPrepError
from rewardcli.files import read_json_object
from rewardcli.version import __version__


class StoredRecord(BaseModel):
    # Later releases may add keys without a new version; they are kept when we write it back.
    model_config = ConfigDict(frozen=True, extra="allow")


class VersionedRecord(StoredRecord):
    """A whole file. A subclass gives its current version as the default of `format_version`."""

    format_version: int
    written_by: str = f"rewardcli {__version__}"

    @classmethod
    def newest_version(cls) -> int:
        return int(cls.model_fields["format_version"].default)

    def to_bytes(self) -> bytes:
        return (json.dumps(self.model_dump(), indent=2) + "\n").encode()

    @classmethod
    def read(cls, path: Path, fault: type[RewardDataPrepError]) -> Self:
        content = read_json_object(path, fault)
        version, newest = content.get("format_version"), cls.newest_version()
        if type(version) is not int:
            raise fault(f"{path} was not written by rewardcli: it has no format_version.")
        if version > newest:
            raise fault(
                f"{path} has format version {version}; rewardcli {__version__} reads up to "
                f"version {newest}.",
                "Upgrade rewardcli.",
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            cause = f"{where}: {first['msg']}" if where else first["msg"].split(", ", 1)[-1]
            raise fault(f"{path} is damaged: {cause}.") from error
